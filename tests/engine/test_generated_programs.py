"""A few random programs against fp32. `fuzz.py` runs thousands."""

import pytest
from support.generated.programs import OPTIONS, PASSES, Program

from mpjax import _policy


def run(seed):
    program, reference = Program.valid(seed)
    try:
        return program.check(reference, lower=seed % 4 == 0, compile=seed % 10 == 0)[1]
    finally:
        print(program)  # shown on failure


@pytest.mark.parametrize("seed", range(24))
def test_program_computes_what_fp32_does(seed):
    run(seed)


@pytest.mark.slow
def test_every_pass_fires_in_a_right_program():
    idle = set(PASSES)
    for seed in range(24, 300):
        if not (idle := idle - run(seed)):
            break
    assert not idle


def test_every_option_is_drawn():
    assert {f"{key}={value}" for key, (value, _) in _policy._OPTIONS.items()} <= set(OPTIONS)
    assert {option for seed in range(100) for option in Program(seed).options} == set(OPTIONS)
