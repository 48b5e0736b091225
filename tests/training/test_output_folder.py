"""No run loses a model, or a file of the user's own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import arguments, close, lora, posts, refusal, weights
from peft import AutoPeftModelForCausalLM, get_peft_model
from safetensors import SafetensorError

from hf_timestamp import TimestampTrainer
from hf_timestamp.cli.main import main
from hf_timestamp.training.checkpoints import load_checkpoint

OVERWRITE = "--overwrite-output-dir"


@pytest.fixture(scope="module")
def command(backbone, posts_csv):
    def build(folder, *more):
        flags = f"train --model {backbone()} --data {posts_csv} --output-dir {folder} --max-steps 4 --save-steps 2"
        return [*flags.split(), "--context-length", "32", *map(str, more)]

    return build


@pytest.fixture(scope="module")
def first_run(command, tmp_path_factory):
    main(command(folder := tmp_path_factory.mktemp("first")))
    return folder


@pytest.fixture
def folder(first_run, tmp_path):
    return Path(shutil.copytree(first_run, tmp_path / "run"))


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and "_new" not in path.relative_to(folder).parts]
    return {path: path.read_bytes() for path in paths}


def test_a_replacement_that_fails_leaves_the_old_run_and_resumes(command, folder, tmp_path, monkeypatch, capsys):
    before, step = contents(folder), TimestampTrainer.training_step
    assert "not finite" in refusal(capsys, *command(folder, OVERWRITE, "--learning-rate", "1e30"))
    assert contents(folder) == before

    def interrupted(self, *args, **kwargs):
        if self.state.global_step == 3:
            raise OSError("The power failed.")
        return step(self, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(TimestampTrainer, "training_step", interrupted)
        refusal(capsys, *command(folder, OVERWRITE, "--seed", 1))
    assert contents(folder) == before
    main(command(folder, "--resume", "--seed", 1))
    main(command(tmp_path / "unbroken", "--seed", 1))
    close(weights(folder), weights(tmp_path / "unbroken"), 0)
    assert sorted(path.name for path in folder.iterdir()) == sorted(p.name for p in (tmp_path / "unbroken").iterdir())


def test_an_adapter_replaces_a_whole_model_and_names_its_final_folder(command, folder):
    main(command(folder, OVERWRITE, "--lora"))
    assert not (folder / "model.safetensors").exists() and 'repo = "run"' in (folder / "README.md").read_text()
    for saved in (folder, folder / "checkpoint-4"):
        AutoPeftModelForCausalLM.from_pretrained(saved)


@pytest.mark.parametrize("name", ["processing_timestamp.py", "config.json", "results.json", "checkpoint-7/notes.txt"])
def test_a_file_of_the_users_own_is_never_replaced(command, tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert Path(name).parts[0] in refusal(capsys, *command(tmp_path, OVERWRITE))
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize("flag", [OVERWRITE, "--resume"])
def test_nor_is_one_that_the_user_has_edited(command, folder, capsys, flag):
    (folder / "results.json").write_text("[1]")
    assert "results.json" in refusal(capsys, *command(folder, flag))


def test_a_model_from_save_pretrained_is_replaced(command, convert, tmp_path):
    for part in convert():
        part.save_pretrained(tmp_path)
    main(command(tmp_path, OVERWRITE))
    assert load_checkpoint(tmp_path)[0].config.mode == "embedding"


def test_the_base_of_the_adapter_being_trained_is_not_replaced(command, folder, tmp_path, capsys):
    main(command(tmp_path / "adapter", "--model", folder, "--lora"))
    for more in ([], ["--lora"]):
        assert "the base of" in refusal(capsys, *command(folder, "--model", tmp_path / "adapter", OVERWRITE, *more))


def test_a_second_run_on_the_same_folder_is_refused(command, tmp_path, monkeypatch):
    start, second = TimestampTrainer.__init__, []

    def start_another_run_first(self, *args, **kwargs):  # before this one has written anything
        argv = [sys.executable, "-m", "hf_timestamp", *command(tmp_path / "run")]
        second.append(subprocess.run(argv, capture_output=True, text=True))
        start(self, *args, **kwargs)

    monkeypatch.setattr(TimestampTrainer, "__init__", start_another_run_first)
    main(command(tmp_path / "run"))
    assert second[0].returncode == 1 and "Another run is writing" in second[0].stderr


def test_a_checkpoint_resumes_elsewhere_only_as_its_own_run(command, folder, tmp_path, capsys):
    checkpoint = shutil.copytree(folder / "checkpoint-2", tmp_path / "kept")
    posts().assign(body="other").to_csv(tmp_path / "other.csv")
    resume = command(tmp_path / "new", "--resume-from-checkpoint", checkpoint)
    assert "another corpus" in refusal(capsys, *resume, "--data", tmp_path / "other.csv")
    main(resume)
    close(weights(tmp_path / "new"), weights(folder), 0)


def test_the_trainer_does_not_resume_onto_another_range(convert, folder, tmp_path):
    model, processor = convert("embedding", sources=[])
    trainer = TimestampTrainer(model, arguments(tmp_path), train_dataset=[processor("abc", "2003")])
    with pytest.raises(ValueError, match="another origin_us"):
        trainer.train(str(folder / "checkpoint-2"))


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("torch.save", RuntimeError("unexpected pos")),
        ("transformers.PreTrainedModel.save_pretrained", SafetensorError()),
    ],
)
def test_a_full_disk_is_one_line_and_loses_nothing(command, folder, capsys, monkeypatch, target, error):
    def fail(*args, **kwargs):
        raise error

    before = contents(folder)
    monkeypatch.setattr(target, fail)
    assert "MB free" in refusal(capsys, *command(folder, OVERWRITE))
    assert contents(folder) == before


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda card: "# Mine\n\nTagged generated_from_trainer. Contact: [More Information Needed]\n",
        lambda card: card.replace("## Limits", "## Limits\n\nMine."),
        lambda card: card.replace("---\n", "---\nlicense: Mine\n", 1),
    ],
)
def test_an_edited_card_is_kept_and_an_untouched_one_is_renewed(convert, tmp_path, adapter, edit):
    model, card = convert()[0], tmp_path / "README.md"
    model = get_peft_model(model, lora()) if adapter else model
    model.save_pretrained(tmp_path)
    model.config.base_model_name = "someone/renewed"
    model.save_pretrained(tmp_path)
    assert "| someone/renewed |" in card.read_text() and "Framework versions" not in card.read_text()
    card.write_text(edit(card.read_text()))
    model.save_pretrained(tmp_path)
    assert "Mine" in card.read_text()


def test_a_run_leaves_the_users_card_as_it_is(command, folder):
    (folder / "README.md").write_text("Mine: generated_from_trainer")
    main(command(folder, OVERWRITE, "--lora"))
    assert (folder / "README.md").read_text() == "Mine: generated_from_trainer"


def test_a_model_and_an_adapter_do_not_share_a_folder(convert, folder, tmp_path):
    config, adapted = (folder / "config.json").read_text(), get_peft_model(convert()[0], lora())
    with pytest.raises(ValueError, match="holds a whole model"):
        adapted.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text()) == json.loads(config)
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="holds an adapter"), torch.no_grad():
        adapted.merge_and_unload().save_pretrained(tmp_path / "adapter")
