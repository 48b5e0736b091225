import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from helpers import ROOT, close, launch_two
from sharded_run import by_hand, start, with_trainer


@pytest.fixture(scope="module")
def results(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    launch_two("../tests/training/sharded_run", [backbone(), folder])
    return torch.load(folder / "results.pt")


def test_ddp_matches_one_process(results, backbone, tmp_path):
    assert (results["processes"], results["ddp"][0]) == (2, "DistributedDataParallel")
    close(results["ddp"][1:], with_trainer(backbone(), str(tmp_path), 1)[1:])


def test_fsdp2_matches_one_process(results, backbone):
    assert {"FSDPTimestampForCausalLM", "FSDPLlamaDecoderLayer", "FSDPTimeChannel"} <= set(results["units"])
    assert results["shard"] == 130  # of 259 rows
    close(results["fsdp2"], by_hand(*start(backbone())))


def test_the_others_wait_as_long_as_the_first_process_prepares(results):
    assert results["prepared"] == [True, True]


def test_time_stays_float32_under_a_bfloat16_policy(results):
    assert results["dtypes"] == {"angles": torch.float32, "head": torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "kind", "machines"), [("ddp", "MULTI_GPU", 1), ("fsdp2", "FSDP", 1), ("multi_node", "MULTI_GPU", 2)]
)
def test_accelerate_reads_each_config(name, kind, machines):
    config = load_config_from_file(str(ROOT / f"scripts/accelerate/{name}.yaml"))
    assert (config.distributed_type, config.num_machines) == (kind, machines)
