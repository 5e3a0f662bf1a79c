"""A few random programs against fp32. `fuzz.py` runs thousands."""

import pytest
from support.generated import magnitude_steps, repetition_steps
from support.generated.programs import OPTIONS, PASSES, Program

from mpjax._src import policy


def run(seed):
    program, reference = Program.valid(seed)
    try:
        samples = {"lower": seed % 4 == 0, "compile": seed % 10 == 0, "optimise": seed % 6 == 1}
        return program.check(reference, **samples)[1]
    finally:
        print(program)  # shown on failure


@pytest.mark.parametrize("seed", range(24))
def test_program_computes_what_fp32_does(seed):
    run(seed)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(4)
def test_a_fused_option_keeps_no_more_for_the_backward_pass(seed):
    Program.valid(seed)[0].check_sizes()


@pytest.mark.slow
def test_every_pass_fires_in_a_right_program():
    idle = set(PASSES)
    for seed in range(24, 300):
        if not (idle := idle - run(seed)):
            break
    assert not idle


def test_every_option_is_drawn():
    assert set(policy._OPTIONS) <= set(OPTIONS)
    assert {option for seed in range(100) for option in Program(seed).options} == set(OPTIONS)


def test_every_step_and_size_is_drawn():
    programs = [Program(seed) for seed in range(200)]
    drawn = {step for program in programs for step, *_ in program.plan}
    assert drawn >= {*magnitude_steps.STEPS, *repetition_steps.STEPS}
    assert {size for program in programs for size in program.sizes.values()} >= {2**-24, 1, 2**24}
    assert {program.factor for program in programs} >= {2**-24, 1, 2**24}
    assert any("mpjax.grad" in program.stack for program in programs)
