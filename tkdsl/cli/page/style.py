"""The page's style sheet, and the script that ties its parts together."""

STYLE = """
:root { color-scheme: light dark; --ink: light-dark(#1c2330, #dfe4ec); --faint: light-dark(#5d6778, #98a2b3);
  --paper: light-dark(#f5f6f8, #14171c); --card: light-dark(#fff, #1d2128); --rule: light-dark(#e2e5ea, #303641);
  --lit: light-dark(#fff1bf, #4a4120); --mono: ui-monospace, "DejaVu Sans Mono", Menlo, Consolas, monospace; }
* { box-sizing: border-box; }
body { margin: 0; background: var(--paper); color: var(--ink); font: 14px/1.45 system-ui, sans-serif;
  display: grid; grid-template-columns: minmax(0, 1fr) minmax(0, 1fr); gap: 16px; padding: 0 16px; }
main { padding: 16px 0; }
aside { position: sticky; top: 0; height: 100vh; padding: 16px 0; display: flex; flex-direction: column; }
@media (max-width: 1000px) { body { display: block; } aside { position: static; } }
h1 { margin: 0; font-size: 22px; } h2 { margin: 0 0 6px; font-size: 15px; }
h3 { margin: 18px 0 6px; font-size: 13px; }
h1, h2, p, td, li { overflow-wrap: anywhere; }
p, ul { margin: 4px 0; } small, .faint, th { color: var(--faint); font-weight: normal; }
section { background: var(--card); border: 1px solid var(--rule); border-radius: 8px; padding: 12px 14px;
  margin-top: 12px; }
aside section { margin: 0; display: flex; flex-direction: column; min-height: 0; }
aside .source { flex: none; max-height: 42%; margin-bottom: 12px; } aside .cuda { flex: 1; }
pre, code { font: 12px/1.5 var(--mono); margin: 0; } main pre { white-space: pre-wrap; }
.listing { overflow: auto; position: relative; }
.line { display: block; width: max-content; min-width: 100%; }
.line::before { content: attr(data-number); display: inline-block; width: 4ch; margin-right: 2ch; text-align: right;
  color: var(--faint); }
.comment { color: var(--faint); } [data-place] { cursor: pointer; } .line.lit { background: var(--lit); }
.figures { display: flex; flex-wrap: wrap; gap: 8px 32px; margin: 8px 0; }
.figures b { display: block; font-size: 20px; font-weight: 600; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
th, td { text-align: left; vertical-align: top; padding: 3px 12px 3px 0; border-top: 1px solid var(--rule); }
th { white-space: nowrap; width: 1%; }
svg { display: block; width: 100%; max-width: 900px; font-size: 11px; }
text { fill: var(--ink); } text.faint { fill: var(--faint); } text.strong { font-weight: 600; }
line.rule { stroke: var(--rule); } rect { fill: #8892a4; } rect.track { fill: var(--rule); }
rect.tensor, .chosen { fill: #2f6fde; } rect.alu { fill: #e08a1e; } rect.special { fill: #c4498f; }
rect.shared { fill: #1f9e89; } rect.l2 { fill: #7c5cd6; }
rect.odd { fill-opacity: 0.55; } rect.lit { stroke: var(--ink); stroke-width: 1.5; }
.roof { fill: none; stroke: var(--ink); stroke-width: 1.5; } .runner { fill: none; stroke: var(--faint); }
"""

SCRIPT = """
document.addEventListener("click", ({ target }) => {
  const place = target.closest("[data-place]")?.dataset.place;
  if (!place) return;
  for (const part of document.querySelectorAll("[data-place]")) {
    part.classList.toggle("lit", part.dataset.place === place);
  }
  for (const listing of document.querySelectorAll(".listing")) {
    const first = listing.querySelector(".lit");
    if (first && !listing.contains(target)) listing.scrollTop = first.offsetTop - listing.clientHeight / 4;
  }
});
for (const listing of document.querySelectorAll(".cuda .listing")) {
  listing.scrollTop = listing.querySelector(".entry")?.offsetTop ?? 0;
}
"""
