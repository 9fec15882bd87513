import numpy as np

import packedarray as pk
from examples import life


def test_a_glider_goes_round_the_torus():
    start = pk.zeros((7, 7), pk.bool_)
    start[:3, :3] = [[0, 1, 0], [0, 0, 1], [1, 1, 1]]
    grid = start
    for moves in range(1, 8):
        for _ in range(4):
            grid = life.step(grid)
        assert np.array_equal(grid, np.roll(start.unpack(), (moves, moves), (0, 1)))


def test_the_program(capsys):
    cells = life.random_grid(45).unpack()
    for _ in range(5):
        cells = life.step.__wrapped__(cells)
    life.main(["--size", "45", "--generations", "5"])
    assert f"\n{cells.sum()} of 2,025 cells are alive" in capsys.readouterr().out
