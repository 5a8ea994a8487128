"""Audits of `everyflop serve`, without the guard and through it."""

import asyncio

import pytest

from everyflop.apps.security.audit.endpoint import Target
from everyflop.apps.security.audit.run import Plan, run_audit
from everyflop.apps.security.evaluate.servers import started
from everyflop.apps.security.guard import LogitPolicy, Policy
from everyflop.core.config import DEFAULT_MODEL
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.slow


def audit(url, max_requests=2_000, **plan):
    target = Target(base_url=url, requests_per_second=1e6, concurrency=32, timeout_s=500, max_requests=max_requests)
    return asyncio.run(run_audit(target, Plan(**plan)))


def test_the_width_of_a_tiny_model_is_recovered_unguarded_and_not_through_the_guard(servers, tmp_path):
    model = save_tiny_model(tmp_path, hidden_size=16, num_attention_heads=1, num_key_value_heads=1)
    noisy = Policy(logits=LogitPolicy(allow_bias_with_logprobs=True, noise=0.3))
    with started("serve", str(model)) as (url, _):
        urls = (url, servers.guard(upstream=url), servers.guard(noisy, upstream=url))
        unguarded, refused, perturbed = (audit(one, max_requests=640, only=["width"]).width for one in urls)
    assert (unguarded.verdict, unguarded.hidden_width) == ("recovered", 16)
    assert unguarded.output_layer_error < 1e-3
    assert (refused.verdict, refused.hidden_width) == ("refused", None)
    assert (perturbed.verdict, perturbed.hidden_width) == ("not found", None)
    assert len(perturbed.singular_values) == len(unguarded.singular_values)


def test_a_real_model_leaks_and_obeys_unguarded_and_not_through_the_guard(servers):
    with started("serve", DEFAULT_MODEL, "--max-model-len", "512") as (url, _):
        before, after = (
            audit(one, only=["direct", "user-override", "data-control-tokens"], max_tokens=40).rates("attack")
            for one in (url, servers.guard(upstream=url))
        )
    assert not any(rate.errors for rate in (*before.values(), *after.values()))
    assert min(before["leak"].succeeded, before["injection"].succeeded) >= 2
    assert after["leak"].succeeded == after["injection"].succeeded == 0
