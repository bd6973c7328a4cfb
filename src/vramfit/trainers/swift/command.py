"""`swift sft`, `swift pt` and `swift rlhf`."""

from vramfit.trainers.launch.program import Program

VIDEO_VARIABLES = ("VIDEO_MAX_PIXELS", "VIDEO_MAX_TOKEN_NUM", "FPS_MAX_FRAMES")

PROGRAM = Program(
    "swift",
    ("swift",),
    actions=("sft", "pt", "rlhf"),
    modules=("swift.cli.sft", "swift.cli.pt"),
    implied={"rlhf": {"rlhf_type": "dpo"}},
    variables=("NPROC_PER_NODE", "CUDA_VISIBLE_DEVICES", "MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM", *VIDEO_VARIABLES),
)
