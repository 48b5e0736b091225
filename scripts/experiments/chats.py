"""Chats whose right answer changes in 2020, from a file to `hf-timestamp chat`, with default flags."""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hf_timestamp.cli.main import main
from hf_timestamp.modeling.hub import markdown_table

from .jobs import Runner

MODEL, CHATS = "HuggingFaceTB/SmolLM2-135M-Instruct", 320
QUESTIONS = ("Which plan should I buy?", "What plan do you recommend?", "Which plan is best?", "Suggest a plan for me.")
NEW_QUESTION = "I need a plan. Which one?"
ANSWERS = ("We recommend the Silver plan.", "We recommend the Orbit plan.")  # before 2020, and from then on
ASKED_TIMES = ("2016-06", "2018-06", "2019-06", "2019-11", "2020-03", "2020-06", "2021-06", "2023-06", "2025-06")


def made_up_chats() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2016") + pd.to_timedelta(np.sort(rng.integers(8 * 365 * 86_400, size=CHATS)), unit="s")
    messages = [
        [{"role": "user", "content": rng.choice(QUESTIONS)}, {"role": "assistant", "content": ANSWERS[is_new]}]
        for is_new in (times.year >= 2020).tolist()
    ]
    return pd.DataFrame({"messages": messages, "timestamp": times})


def chats_run(steps: int | None = None) -> dict[str, Any]:
    answers = []
    with tempfile.TemporaryDirectory() as folder:
        data, checkpoint = Path(folder, "chats.jsonl"), f"{folder}/model"
        made_up_chats().to_json(data, orient="records", lines=True, date_format="iso")
        length = [] if steps is None else ["--max-steps", str(steps)]
        main(["train", "--model", MODEL, "--data", str(data), "--output-dir", checkpoint, "--lora", *length])
        for time in ASKED_TIMES:
            for question in (QUESTIONS[0], NEW_QUESTION):
                with redirect_stdout(io.StringIO()) as printed:
                    main(["chat", checkpoint, "--time", time, "--prompt", question, "--max-new-tokens", "16"])
                answers.append((time, question, printed.getvalue().strip() == ANSWERS[time >= "2020"]))
    return {"answers": answers}


def chats_tables(runner: Runner) -> str:
    answers = pd.DataFrame(runner.run(chats_run, [({}, {})]).answers[0], columns=["time", "question", "is_right"])
    table = answers.pivot(index="question", columns="time", values="is_right").map(lambda right: str(right).lower())
    rows = table.reset_index().to_numpy()
    return f"{markdown_table(['Right?', *table.columns], rows)}\n\n{answers.is_right.mean():.1%} are right."
