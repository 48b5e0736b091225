"""What the commands say first, and how `train` ends."""

import json
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import posts

from hf_timestamp import load_corpus, source_receipt
from hf_timestamp.analysis.conclusion import conclude
from hf_timestamp.cli.date import _headline as date_headline
from hf_timestamp.cli.main import COMMANDS, EXAMPLES, build_parser, main
from hf_timestamp.cli.scores import use_of_dates
from hf_timestamp.training.metrics import paired_difference

RUN = "--source-column author --context-length 32 --max-steps 20 --logging-steps 2 --learning-rate 1e-3"


def printed(capsys, words):
    capsys.readouterr()
    main(shlex.split(words))
    return capsys.readouterr()


@pytest.fixture(scope="module")
def trained(backbone, posts_csv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    main(f"train --model {backbone()} --data {posts_csv} --output-dir {folder} {RUN}".split())
    return folder


def test_train_shows_no_dicts_and_ends_with_an_answer_and_a_command_that_runs(backbone, posts_csv, tmp_path, capsys):
    words = f"train --model {backbone()} --data {posts_csv} --output-dir {tmp_path} {RUN} --heldout-fraction 0.3"
    output = printed(capsys, words)
    assert "'loss'" not in output.out + output.err
    assert re.search(r"Step 10 of 20, loss \d\.\d+, about \d+ seconds left", output.err)
    before, after = map(float, re.search(r"took the loss from (\S+) to (\S+)\.", output.out).groups())
    assert after < before - 0.5 and "The model uses the date" in output.out
    assert re.findall(r"^  \[(\d{4})-", output.out, re.M) in (["2001", "2018"], ["2001", "2019"])
    assert printed(capsys, output.out.splitlines()[-1].removeprefix("  hf-timestamp")).out.startswith("[201")


def test_a_file_that_fills_one_step_is_learned_from(backbone, trained, tmp_path, capsys):
    posts().head(20).assign(created_at=pd.date_range("2031", periods=20)).to_csv(tmp_path / "few.csv")
    for name, model in (("first", backbone()), ("update", trained)):
        words = f"train --model {model} --data {tmp_path}/few.csv --output-dir {tmp_path / name} --logging-steps 1"
        assert "only one step" in printed(capsys, words).out
        first_step = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"][0]
        assert first_step["learning_rate"] > 0
    assert "in a corpus with" in printed(capsys, f"inspect {tmp_path}/first").out.splitlines()[0]


def test_a_model_that_has_only_counted_names_no_writer(backbone, posts_csv, tmp_path, capsys):
    rates = "--learning-rate 0 --time-learning-rate 0"
    printed(capsys, f"train --model {backbone()} --data {posts_csv} --output-dir {tmp_path} {RUN} {rates}")
    assert printed(capsys, f"date {tmp_path} --text xyzzyx").out.startswith("No writer stands out for 'xyzzyx'. It was")
    assert "by its counts of words alone" in printed(capsys, f"inspect {tmp_path}").out


def test_a_terminal_gets_one_bar_with_the_loss(backbone, posts_csv, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    output = printed(capsys, f"train --model {backbone()} --data {posts_csv} --output-dir {tmp_path} {RUN}")
    assert re.search(r"step 20 of 20, loss \d\.\d+, 00:00 left", output.err) and "Step 10" not in output.err


def test_a_gap_within_its_margin_is_no_use_of_the_date():
    scores = {"loss": 2.0, "loss_shuffled_dates": 2.1}
    assert "Too little" in use_of_dates({"heldout": scores})
    assert "no clear use" in use_of_dates({"heldout": scores | {"shuffled_dates_margin": 0.2}})


def test_inspect_names_the_words_that_rose_and_fell(trained, capsys):
    found = json.loads(printed(capsys, f"inspect {trained} --json").out)
    assert (set(found["rising"]), set(found["falling"])) == (set("xyz"), set("abc"))
    output = printed(capsys, f"inspect {trained}").out
    assert output.startswith("This model follows the date from 2000-") and "Words that rose most" in output


def test_date_leads_with_its_guess_beside_chance(trained, capsys):
    first_line = printed(capsys, f"date {trained} --text xyzzyx").out.splitlines()[0]
    assert re.fullmatch(r"No writer stands out for 'xyzzyx'\. It was most likely written around 201\S+\.", first_line)
    dating = SimpleNamespace(best=pd.Timestamp("2015-06-01"), low=pd.Timestamp("2010"), high=pd.Timestamp("2019"))
    lead = date_headline("xyz", dating, pd.Series({"ann": 0.7, "bob": 0.3}))
    assert lead == "'xyz' was most likely written around 2015-06-01, by 'ann' (70.0%, where chance is 50.0%)."


def test_the_receipt_reads_a_context_of_training_and_leads_by_leaving_out(trained, posts_csv, capsys):
    words = f"trust {trained} --data {posts_csv} --query xyz --time 2015"
    sources = pd.DataFrame(json.loads(printed(capsys, f"{words} --json").out)["sources"]).set_index("source")
    assert sources.tokens.sum() < 32
    expected = f"relies most on '{sources.left_out.idxmin()}'" if sources.left_out.min() < -0.01 else "relies on none"
    assert expected in printed(capsys, words).out.splitlines()[0]


def test_attention_that_goes_to_whoever_wrote_last_is_chance(convert):
    model, processor = convert("ordinal", generator="decay", time_scales=["day", "week"])
    events = pd.DataFrame({"text": "abc", "time": ["2001-01-01", "2003-12-31 23:00"], "who": ["ann", "bo"]})
    last = source_receipt(model, processor, load_corpus(events, source="who"), "q", "2004").sources.loc["bo"]
    assert last.attention > 0.99 and last.chance > 0.99


def test_compare_counts_its_runs_and_opens_with_a_command_that_runs(backbone, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    posts(400).to_csv("<b> posts.csv", index=False)
    words = f"compare --model {backbone()} --data '<b> posts.csv' --output_dir=out {RUN} --hub-token secret"
    output = printed(capsys, f"{words} --seeds 0 1 --arms ordinal text_prefix default embedding --prefix-formats %Y %b")
    assert re.findall(r"Run (\d) of 7", output.err) == list("1234567")
    assert "default (a learned time embedding)" in output.out.splitlines()[1]
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("hf-timestamp train") < page.index("<table") and "<b>" not in page
    assert "secret" not in output.out + page and "--max-steps 20" not in output.out + page
    printed(capsys, re.search(r"^  hf-timestamp (train .*)", output.out, re.M)[1])
    assert json.loads((tmp_path / "my-model/config.json").read_text())["mode"] == "embedding"


def conclusion_of(by_seed, steps=500):
    """The conclusion when the embedding's loss, less that without time, is this for each seed."""
    plain = {"mode": "ordinal", "date_format": None, "generator": None, "shuffled": False, "steps": [steps]}
    arms = {"ordinal": plain | {"heldout_loss": [3.0]}}
    arms["embedding"] = plain | {"mode": "embedding", "heldout_loss": 3 + np.array(by_seed)}
    difference = paired_difference(np.outer(by_seed, np.ones(20)), np.ones(20))
    row = {"arm": "embedding", "against": "ordinal", "split": "heldout"} | difference
    return conclude({"arms": arms, "differences": [row], "labels": [], "classes": []}, [])


def test_a_conclusion_says_how_sure_it_is_and_what_is_missing():
    assert conclusion_of([-0.3, -0.31, -0.32]).headline == "Use embedding (a learned time embedding)."
    assert conclusion_of([0.3, 0.31, 0.32]).headline == "Use ordinal (no time)."
    one_seed = conclusion_of([0.34], steps=20)
    assert "too early" in one_seed.headline and "--mode ordinal" in one_seed.command
    assert "0.340 nats a token lower" in one_seed.reasons[0] and "2 more seeds" in one_seed.reasons[0]
    assert "130 more" in one_seed.reasons[-1]
    assert "2 more seeds" in conclusion_of([-0.1, -0.2]).reasons[0]
    assert "would not settle" in conclusion_of([-0.1, 0.101]).reasons[0]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example_that_parses(command, capsys):
    assert build_parser().parse_args([command, *shlex.split(EXAMPLES[command])]).command == command
    with pytest.raises(SystemExit):
        main([command, "--help"])
    before, _, research = capsys.readouterr().out.partition("research options")
    assert f"hf-timestamp {command} {EXAMPLES[command]}".strip() in before
    assert ("--drift-turns" in research) == (command in ("demo", "train", "compare")) and "--drift" not in before
