"""Programs that assign into computed arrays. Each takes an 8 x 8 matrix and 8 indices, and NumPy can run it."""


def rows_by_substitution(x, ids, lib):
    t = lib.tril(x, -1) / 4
    for i in range(1, len(t)):
        t[i, :i] = t[i, :i] + (t[i, :i, None] * t[:i, :i]).sum(axis=0)
    return t


def slices_and_steps(x, ids, lib):
    t = x.copy()
    t[0] = 7
    t[1:7:2, ::-3] = x[:3, :3]
    t[:, -1] += x[2]
    t[2:, None, 1:3] *= t[:-2, None, :2]
    t[5:2] = 9
    t[...] = t + t[::-1]
    return t


def run_time_indices(x, ids, lib):
    t = x * 2
    t[ids[0]] = x[ids[1]]
    t[ids[2], ids[3] - 8] -= 5
    t[: ids[4], ids[5] :] = 0
    return t


def integer_arrays(x, ids, lib):
    t, i = x + 1, lib.arange(8)
    t[i, i] = x[0]
    t[i, ids] -= 1
    t[[6, 1]] = x[:2]
    t[ids[:2, None], [0, 7]] += x[:2, :2]
    return t


def masks(x, ids, lib):
    t = x.copy()
    t[t < 0] = 0.5
    t[ids > 3] += x[0]
    t[2:, ids < 2] *= 3
    t[..., ids == 5] = x[1, 1]
    t[0, [True, False] * 4] = -1
    return t


def names_and_views(x, ids, lib):
    t = x * 1
    same, row, turned, flat, copy, scalar = t, t[2], t.T, t.reshape(-1), t.copy(), t[2, 1]
    corner, plus = turned[1:, ::2][2:], +t
    same[2, 1] = 40
    row[3:] = row[1]
    corner[1] += 100
    flat[::9] = -3
    row *= 2
    t[4][5] = 6
    t[6], t[7] = t[7], t[6]
    return same + 2 * turned + row + corner.sum() + 3 * copy + scalar + 5 * plus


def _clear_column(matrix, j, unless):
    if unless:
        return
    matrix[:, j] = 0


def helpers_and_containers(x, ids, lib):
    pair = [x + 1, x + 2]

    def bump(i):
        pair[1][i] += 1

    for i in range(8):
        _clear_column(pair[0], i, ids[i] > 3)
        bump(ids[i])
    return pair[0] * pair[1]


def branches_and_exits(x, ids, lib):
    t = lib.zeros_like(x) + x
    first = t[0]
    while t[0, 0] < 50:
        t[0, 0] += 20
    for i in range(8):
        if ids[i] == 0:
            break
        if ids[i] % 2:
            t[i, i:] = first[i:]
            continue
        t[0] += 1
    return t


def rebound_in_a_loop(x, ids, lib):
    t = x.copy()
    for i in range(3):
        t[i] = t[i + 1]
        t = t * 0.5
        if ids[i] > 2:
            t = t + 1
        t += 1
    t[7] = 1
    return t


def lu_with_pivoting(x, ids, lib):
    t = x + lib.eye(8, dtype=x.dtype) * 0.37
    for j in range(7):
        pivot = j + lib.abs(t[j:, j]).argmax()
        upper = t[j].copy()
        t[j] = t[pivot]
        t[pivot] = upper
        below = t[j + 1 :, j]
        below /= t[j, j]
        t[j + 1 :, j + 1 :] -= below[:, None] * t[j, j + 1 :]
    return t


PROGRAMS = [
    rows_by_substitution,
    slices_and_steps,
    run_time_indices,
    integer_arrays,
    masks,
    names_and_views,
    helpers_and_containers,
    branches_and_exits,
    rebound_in_a_loop,
    lu_with_pivoting,
]
