import csv
import json
import subprocess
import sys

import pytest

from vramfit.units import MIB

LLAMA = "parallel meta-llama/Llama-3.1-8B -s 4096 --gpu A100-80GB"
NODE = f"{LLAMA} --gpus 8 --global-batch 64"
EVERY = f"{NODE} --num-configs 10000 --format json"
HEADER = (
    "job_id,mp_degree,sharding_degree,pp_degree,dp_degree,sharding_stage,micro_batch_size,vpp_degree,use_recompute,"
    "recompute_granularity,acc_steps,global_batch_size,exec_time,tokens/s,max_mem_usage,error_info"
)
HISTORY = f"""{HEADER}
1,4,2,1,1,1,2,1,False,full,16,64,40.5,,OOM,"Out of memory, rank 3"
2,2,4,1,1,2,2,1,True,core_attn,8,64,61.2,9120.5,51200,
3,1,8,1,1,3,1,1,True,full,8,64,3.0,,,timeout
"""


def test_layouts_fit_and_are_ranked_and_counted(vramfit):
    found = vramfit(EVERY).json
    layouts = found["layouts"]
    assert found["considered"] - sum(found["removed"].values()) == found["kept"] == len(layouts) > 100
    times = [round(each["estimated_step_seconds"], 9) for each in layouts]
    assert times == sorted(times)
    for each in layouts:
        assert each["data"] * each["tensor"] * each["pipeline"] * each["sharding"] == 8
        assert each["data"] * each["sharding"] * each["micro_batch"] * each["accumulation"] == 64
        assert each["peak_bytes"] + each["driver_bytes"] <= 0.95 * found["capacity_bytes"]


def test_the_table_shows_each_split_before_near_copies(vramfit):
    def splits(more):
        rows = csv.DictReader(vramfit(f"{NODE} --format csv {more}").out.splitlines())
        return {(row["tensor"], row["pipeline"], row["sharding"] != "1" and row["stage"]) for row in rows}

    assert len(splits("")) == 10 > len(splits("--plain-ranking"))
    table = vramfit(NODE)
    assert "Step times are estimates" in table.prose and "S8 memory" in table.out
    assert max(map(len, table.out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("key", "values"),
    [
        *[(key, [1, 2]) for key in ("data", "tensor", "pipeline", "interleave", "sharding", "micro_batch")],
        ("stage", [2, 3]),
        ("recompute", ["core_attn", "full"]),
        ("sequence_parallel", [True]),
        ("sharding_overlap", [False, True]),
    ],
)
def test_every_dimension_can_be_pinned(vramfit, key, values):
    layouts = vramfit(f"{EVERY} --{key} {','.join(map(str, values))}").json["layouts"]
    assert {each[key] for each in layouts} == set(values)


def test_repeated_options_all_count(vramfit):
    found = vramfit(f"{EVERY} --exclude mp2 --exclude pp* --custom a=x,y --custom b=z -b 1").json
    assert {(each["tensor"], each["pipeline"]) for each in found["layouts"]} == {(1, 1), (4, 1), (8, 1)}
    assert {tuple(each["custom"].items()) for each in found["layouts"]} == {(("a", a), ("b", "z")) for a in "xy"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--gpus 7 --global-batch 64", "Rule S4 batch removed the last candidates: data 7"),
        ("--gpus 64 --global-batch 1", "Rule S4 batch"),
        ("--gpus 8 --global-batch 64 --tensor 8 --pipeline 2", "Rule S7 gpu count"),
        ("--gpus 8 --global-batch 64 --exclude mbs*", "Rule S9 pattern"),
        ("--gpus 1 --global-batch 64", "Rule S8 memory"),
        ("--gpus 7 --global-batch 64 --emit megatron", "Rule S4 batch"),
    ],
)
def test_the_rule_that_removed_the_last_layouts_is_named(vramfit, options, said):
    result = vramfit(f"{LLAMA} {options}")
    assert result.code == 1 and said in result.err


def test_why(vramfit):
    third = vramfit(EVERY).json["layouts"][2]
    answer = vramfit(f"{NODE} --format json --why {third['name']}")
    assert (answer.code, answer.json["rank"], answer.json["estimate"]) == (0, 3, third)
    assert vramfit(f"{NODE} --why mp4").out.startswith("dp2_mp4_pp1_")
    removed = vramfit(f"{NODE} --why dp8")
    assert removed.code == 1 and "S8 memory: it needs" in removed.out


def why(vramfit, name, more=""):
    return vramfit(f"{NODE} --history history.csv --format json --why {name} {more}").json


@pytest.mark.parametrize(
    "saved",
    [
        HISTORY.encode(),
        HISTORY.replace("\n", "\r\n").encode("utf-8-sig"),
        HISTORY.replace(",", "\t").encode("utf-16"),
        ("Tuning, May\n\n" + HISTORY.replace(",", ";").replace(".", ",").replace("False", "FALSE")).encode(),
        (HISTORY + "\n" + HISTORY).encode(),
    ],
)
def test_a_history_prunes_what_its_runs_dominate(vramfit, tmp_path, saved):
    (tmp_path / "history.csv").write_bytes(saved)
    assert why(vramfit, "mp4_sharding2_mbs2")["rule"] == "H0 measured"
    slower = "mp2_sharding4_stage3_mbs2_granularity2"
    assert why(vramfit, slower)["rule"] == "H4 stage"
    assert why(vramfit, slower, "--keep-slower")["kept"]
    assert why(vramfit, "sharding8_stage3_recompute1")["estimate"]["history"] == "failed"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("\n2,2,4", "\n2,two,4", "line 3: mp_degree 'two'"),
        ("True,core_attn", "True,some", "line 3: recompute_granularity 'some'"),
        ("51200", "lots", "line 3: max_mem_usage 'lots'"),
        ("timeout", "time,out", "line 4: there are more cells"),
        ('rank 3"', "rank 3", "line 2: not valid CSV"),
        ("vpp_degree", "vpp", "no vpp_degree column"),
        (HEADER, "", "no header"),
    ],
)
def test_a_malformed_history_names_its_row(vramfit, tmp_path, old, new, said):
    (tmp_path / "history.csv").write_text(HISTORY.replace(old, new))
    result = vramfit(f"{NODE} --history history.csv")
    assert (result.code, result.out) == (2, "") and said in result.err and "history.csv" in result.err


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--gpus 8", "needs --global-batch"),
        ("--global-batch 8", "needs --gpus"),
        *[
            (f"--gpus 8 --global-batch 8 {options}", said)
            for options, said in [
                ("--exclude mp2__pp2", "'mp2__pp2'"),
                ("--exclude stage7", "stage7 is out of range"),
                ("--exclude shard2", "Did you mean sharding?"),
                ("--why mp*", "a star"),
                ("--tensor 0", "--tensor '0'"),
                ("--custom fuse", "fusion=on,off"),
                ("--keep-slower", "--history"),
                ("--history absent.csv", "absent.csv"),
            ]
        ],
        ("--gpus 55440 --global-batch 720720 --refined-recompute a,b,c,d,e,f,g,h", "Pin some dimensions"),
    ],
)
def test_bad_input(vramfit, options, said):
    result = vramfit(f"{LLAMA} {options}")
    assert (result.code, result.out) == (2, "") and said in result.err


def test_megatrons_arguments_are_a_bash_array(vramfit, tmp_path):
    pinned = "--tensor 2 --pipeline 4 --interleave 2 -b 1 --recompute core_attn --sequence-parallel true"
    (tmp_path / "args.sh").write_text(vramfit(f"{NODE} {pinned} --emit megatron --set", "name=x\ntouch y").out)
    words = subprocess.check_output(["bash", "-c", '. ./args.sh; echo "${MEGATRON_ARGS[@]}"'], text=True)
    for expected in (
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 4 --micro-batch-size 1 --global-batch-size 64",
        "--num-layers-per-virtual-pipeline-stage 4 --sequence-parallel --recompute-granularity selective",
        "--group-query-attention --num-query-groups 8 --swiglu",
    ):
        assert expected in words
    assert not (tmp_path / "y").exists()


def test_what_megatrons_arguments_leave_out_is_said(vramfit):
    assert "also has" not in vramfit(f"{NODE} --emit megatron").err
    gemma = vramfit("parallel google/gemma-2-2b --gpu H100 --gpus 8 --global-batch 8 --emit megatron")
    assert "a gated gelu_tanh MLP, sandwich blocks" in gemma.err


def test_deepspeeds_and_paddles_settings(vramfit):
    pinned = f"{NODE} --sharding 8 --stage 3 -b 2 --recompute full"
    deepspeed, paddle = vramfit(f"{pinned} --emit deepspeed"), vramfit(f"{pinned} --emit paddle --custom fuse=on")
    assert (deepspeed.json["zero_optimization"]["stage"], deepspeed.json["gradient_accumulation_steps"]) == (3, 4)
    assert "--recompute-granularity full" in deepspeed.err and "untested on a GPU" in deepspeed.err
    assert vramfit(f"{NODE} --tensor 8 --emit deepspeed").json["zero_optimization"]["stage"] == 1
    expected = {"sharding": "stage3", "sharding_parallel_degree": 8, "recompute": True, "fuse": "on"}
    assert expected.items() <= paddle.json.items()


def test_the_estimator_answers_paddles_command_line(vramfit, tmp_path):
    (tmp_path / "tool.py").write_text(vramfit(f"{NODE} --emit paddle-estimator").out)
    flags = (
        "--dp_degree 1 --mp_degree 2 --pp_degree 1 --vpp_degree 1 --sharding_degree 4 --sharding_stage 2 "
        "--use_recompute False --micro_batch_size 1 --recompute_granularity full --hidden_size"
    )
    good, other = (
        subprocess.run([sys.executable, "tool.py", *flags.split(), width], capture_output=True, text=True)
        for width in ("4096", "1024")
    )
    estimate = vramfit(f"{NODE} --format json --why mp2_sharding4_stage2_recompute0").json["estimate"]
    assert float(good.stdout) == pytest.approx((estimate["peak_bytes"] + estimate["driver_bytes"]) / MIB, abs=0.01)
    assert other.returncode == 2 and "--hidden_size is 1024" in other.stderr


def test_a_files_run_options_are_defaults(vramfit, tmp_path):
    run = {"gpu": "H100", "gpus": 4, "sequence_len": 300, "batch_size": 3}
    (tmp_path / "mine.json").write_text(json.dumps(vramfit("spec google/gemma_2b").json | {"run": run}))
    found = vramfit("parallel mine.json --global-batch 8 --format json").json
    assert (found["gpus"], found["sequence_len"]) == (4, 300)
