"""A dozen families that differ from each other, by the checks of scripts/families.py."""

import families
import pytest
from tiny_configs import tiny_model

from hf_timestamp.modeling.time_lexicon import LogitBias

BOTH = "llama gpt_neox cohere gemma3_text qwen3_moe deepseek_v2 gpt_oss qwen3_next".split()
NO_ROTATION = "gpt2 bloom opt falcon".split()


@pytest.mark.parametrize("family", BOTH + NO_ROTATION)
def test_a_family_works_or_is_refused(family):
    result = families.try_family(family)
    assert result["embedding"] == "yes"
    assert result["rotation"].partition(":")[0] == ("yes" if family in BOTH else "refused")


def test_the_checks_notice_a_part_that_has_no_effect(monkeypatch):
    monkeypatch.setattr(LogitBias, "add_to", lambda self, logits, *others: logits)
    assert families.try_mode(tiny_model("llama"), "embedding") == "WRONG: lexicon.gains, lexicon.slopes"
