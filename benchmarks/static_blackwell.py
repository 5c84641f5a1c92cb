"""The rows of `static.py` for sm_100a, where the work of a main loop is spread over several roles.

Each role's loop counts once for each of its warps. The sum is divided by four, to compare with a warpgroup on Hopper.
"""

import math

from attention import attention
from matmul import matmul

from benchmarks.machine_code import role_loop, whole
from tkdsl.backends.cuda.toolchain.sass import disassemble
from tkdsl.ir.layouts import WARP
from tkdsl.ir.ops.scheduled import programs_of
from tkdsl.ir.parse import from_text

HEAD = 128
MOST_INSTRUCTIONS = {matmul: 6.4, attention: 95}
PEER_TILES = {matmul: (128, 256, 64), attention: (128, 128)}
# An instruction that each role's loop has, and perhaps one that it lacks.
SIGNS = {"loads": ["UTMALDG"], "MMAs": ["UTCHMMA"], "softmax": ["FMNMX3?"], "rescaling": ["STTM", "F2FP"]}
OUR_ROLES = {"producer": "loads", "issuer": "MMAs", "consumers": "softmax", "rescalers": "rescaling"}


def per_megaflop(kernel, sass, warps, tiles, has_slack=False):
    """Gives the figure, and its terms. A matmul's other warps work only between its loops."""
    roles = [role for role in warps if role in (SIGNS if kernel is attention else ("loads", "MMAs"))]
    lengths = {role: len(role_loop(sass, *SIGNS[role], has_slack=has_slack).instructions) for role in roles}
    megaflops = 2 * math.prod(tiles) * (2 * HEAD if kernel is attention else 1) / 1e6
    count = sum(lengths[role] * warps[role] for role in roles) / 4 / megaflops
    return count, " + ".join(f"{lengths[role]} x {warps[role]}" for role in roles)


def rows(peer):
    """`peer` gives the cubin of Triton's kernel of a name, and the warps of each of its roles."""
    for kernel, most in MOST_INSTRUCTIONS.items():
        cubin, peer_warps = peer(kernel.__name__)
        theirs = per_megaflop(kernel, disassemble(cubin), peer_warps, PEER_TILES[kernel])
        built = kernel.compile(arch="sm_100")
        (grid,), (launch,) = from_text(built.ir).grids(), built.report.to_dict()["launches"]
        warps = {OUR_ROLES[role.name]: math.ceil(role.active / WARP) for role, _ in programs_of(grid)}
        tiles = launch["schedule"]["tiles"].values()
        ours = per_megaflop(kernel, built.sass, warps, tiles)
        label = f"{kernel.__name__} on sm_100: instructions per MFLOP (counted)"
        cells = (f"{count:.1f} ({terms})" for count, terms in (theirs, ours))
        yield label, *cells, f"at most {most}", ours[0] <= most and not whole(built.sass).count("STL")
        if launch["schedule"]["slack"]:
            count, terms = per_megaflop(kernel, built.sass, warps, tiles, has_slack=True)
            yield "The same, when no row is rescaled", "", f"{count:.1f} ({terms})", "", True
