"""The data and the schedule in a file of TRL's."""

from typing import TYPE_CHECKING, Any

from vramfit.documents.keys import Keys
from vramfit.trainers.common.data_file import HELD_OUT, DataFile, data_file
from vramfit.trainers.common.schedule import saving, schedule

if TYPE_CHECKING:
    from vramfit.run.job import Job


def _mixes_datasets(job: "Job") -> bool:
    return job.run.versions.release("trl") >= (0, 22)  # DatasetMixtureConfig


def _source(job: "Job", file: DataFile) -> dict[str, Any]:
    file.require_plain("TRL's command")
    is_chat = file.is_chat("messages") and "role" in file.row["messages"][0]
    if job.objective.supervised and not (
        is_chat or file.has("text") or file.has("input_ids") or file.has("completion")
    ):
        raise file.unfit(
            "TRL's command", "messages with roles, text, or prompt and completion. --emit python converts them"
        )
    held_out = {"test_split_size": HELD_OUT} if job.run.eval_batch_size else {}
    return {"datasets": [{"path": file.loader, "data_files": str(file.path)}], **held_out}


def _needs_reward(job: "Job") -> bool:
    return job.objective.generates and not job.run.reward_model


def boilerplate(job: "Job") -> dict[str, Any]:
    file = data_file(job)
    named = _source(job, file) if file and _mixes_datasets(job) else {"dataset_name": "YOUR_DATASET"}
    if _needs_reward(job):  # the one of TRL's own that takes any row
        named["reward_funcs"] = ["get_soft_overlong_punishment"]
    return schedule(job) | named | saving(job)


def data_steps(job: "Job") -> list[str]:
    steps = []
    if job.data and not _mixes_datasets(job):
        steps.append("This TRL takes no single file: put it in a folder of its own, and name that as dataset_name.")
    if _needs_reward(job):
        steps.append("reward_funcs only punishes completions over 1,024 tokens. Name your own, as MODULE.FUNCTION.")
    return steps


def local_data(keys: Keys) -> str | None:
    listed = keys.get("datasets")
    if keys.text("dataset_text_field", "text") != "text" or keys.has("chat_template_path") or keys.has("eos_token"):
        return None
    if not (isinstance(listed, list) and len(listed) == 1 and isinstance(listed[0], dict)):
        return None
    files = listed[0].get("data_files")
    file = files[0] if isinstance(files, list) and len(files) == 1 else files
    return file if isinstance(file, str) else None
