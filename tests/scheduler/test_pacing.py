from dataclasses import replace

import pytest

from everyflop.core.limits import Limits
from everyflop.core.overlap import OverlapCosts
from everyflop.scheduler import pacing
from everyflop.scheduler.pacing import paced_budget
from tests.scheduler.simulation import Simulation
from tests.scheduler.test_scheduler import request, text

# Llama-3.1-8B in FP8 on an H100.
H100_COSTS = OverlapCosts((768, 1024, 1280), key_s=2.06e-8, weights_s=2.19e-3, token_s=1.33e-5, pair_s=2.25e-9)
H100 = Limits(2048, 8192, 131_072, 31_000, 32, overlap=H100_COSTS)


def test_halves_are_chosen_for_the_steps_that_an_h100_ran_sooner_in_them():
    assert H100_COSTS.choose(1024, 900_000, 200_000) == H100_COSTS.choose(900, 1_350_000) == 1024
    assert H100_COSTS.choose(768, 900_000, 60_000) == 768
    assert H100_COSTS.choose(490, 735_000) is H100_COSTS.choose(1024, 360_000, 400_000) is None


def test_a_backlog_is_paced_only_if_it_overflows_the_cache_and_decodes_enough_to_hide_its_prompts():
    assert paced_budget(H100, 900, 0, 1000, 1000) == paced_budget(H100, 900, 600, 1000, 1000) == 1024
    assert paced_budget(H100, 2000, 1000, 1000, 1000) == 1280
    unpaced = (400, 0, 1000, 1000), (768, 0, 2048, 128), (4096, 0, 128, 128), (100, 0, 60_000, 1000)
    assert {paced_budget(H100, *backlog) for backlog in unpaced} == {8192}


@pytest.mark.parametrize("overlap", [False, True])
def test_paced_prompts_ride_with_decoding_and_give_the_same_tokens(overlap, monkeypatch):
    monkeypatch.setattr(pacing, "LEAST_PROMPT_TOKENS", 2)
    whole = Limits(16, 100, 48, 60, 4)
    costs = OverlapCosts((16,), key_s=1, weights_s=1, token_s=4, pair_s=0)
    monkeypatch.setattr("everyflop.scheduler.forecast.LARGEST_RESERVATION", 1)

    def mixed_steps(limits):
        simulation, plans = Simulation(limits, overlap), []
        launch = simulation.runner.launch
        simulation.runner.launch = lambda plan, batch: plans.append(plan) or launch(plan, batch)
        simulation.run(*(request(text(20, seed), 20) for seed in range(20)))
        return [len(plan.token_ids) for plan in plans if plan.counts.max() > 1]

    waves, paced = mixed_steps(whole), mixed_steps(replace(whole, overlap=costs))
    assert max(waves) == 100 and max(paced[: len(paced) // 2]) == 16 and len(paced) > 2 * len(waves)
