"""The training libraries' functions and classes, by their dotted names."""

import ast
import re

from vramfit.options.objectives import OBJECTIVES
from vramfit.readers.scripts.python.machine import Call, Library, Machine
from vramfit.readers.scripts.python.paths import MOST_READINGS
from vramfit.readers.scripts.source import Spot
from vramfit.readers.scripts.surroundings import formats
from vramfit.readers.scripts.surroundings.disk import Disk, name_in
from vramfit.readers.scripts.training import lengths
from vramfit.readers.scripts.training.data import (
    Loader,
    Picture,
    Rows,
    Tokenizer,
    encoded,
    of_a_list,
    of_data,
    of_tokens,
)
from vramfit.readers.scripts.training.extensions import of_extension
from vramfit.readers.scripts.training.generation import SIZING, Sampling
from vramfit.readers.scripts.training.loops import Loops
from vramfit.readers.scripts.training.models import (
    CARD,
    FAMILY,
    Config,
    Model,
    Pipeline,
    Wrapper,
    could_change,
    loaded,
    model_in,
)
from vramfit.readers.scripts.training.passes import Output, computed_from
from vramfit.readers.scripts.training.script import MODEL, Script, given, members_in, with_doubts, within
from vramfit.readers.scripts.training.settings import Settings, from_model_config, is_arguments, saved_adapters
from vramfit.readers.scripts.training.tensors import note_kept, of_tensors
from vramfit.readers.scripts.training.trainers import TRAINERS, built
from vramfit.readers.scripts.values import (
    NONE,
    REST,
    UNKNOWN,
    Items,
    Name,
    Thing,
    Unknown,
    Value,
    any_number_of,
    is_list,
    one_of,
    plain_or,
    truth,
    wrapped,
)
from vramfit.trainers.python.keywords import (
    ARGUMENTS,
    LOADER,
    LORA,
    PYTHON,
    QUANTIZATION,
    extension_for,
    extension_names,
)

# The keywords with which a tokenizer is the checkpoint's own.
_PLAIN_LOADING = {
    "model_name",
    "model_max_length",
    "padding_side",
    "pad_token",
    "trust_remote_code",
    "token",
    "use_fast",
}
_INSTALLED = ("torch", "transformers", "peft", "trl", "datasets", "accelerate", "numpy", "yaml", "tqdm")
# They leave alone the lists, dicts and objects that they are given.
_HARMLESS = (
    *(*FAMILY, "datasets", "tokenizers", "safetensors", "huggingface_hub", "modelscope", "evaluate", "kagglehub"),
    *("numpy", "pandas", "polars", "pyarrow", "scipy", "sklearn", "sympy", "matplotlib", "seaborn", "plotly", "PIL"),
    *(
        "wandb",
        "mlflow",
        "swanlab",
        "tensorboard",
        "tensorboardX",
        "trackio",
        "comet_ml",
        "clearml",
        "neptune",
        "weave",
    ),
    *("tqdm", "rich", "loguru", "structlog", "termcolor", "colorama", "tabulate", "IPython", "display", "google"),
    *("nltk", "rouge", "rouge_score", "sacrebleu", "jieba", "math_verify", "regex", "jinja2", "tiktoken", "cv2"),
    *("yaml", "toml", "jsonlines", "orjson", "requests", "psutil", "pynvml", "GPUtil", "packaging", "torchinfo"),
    *("kaggle_secrets", "qwen_vl_utils", "torchvision", "torchmetrics", "codecarbon", "openai", "boto3", "gradio"),
)
_OVERRIDES = re.compile(r"clearml\..*connect\w*")  # with the values that its server has
# By class: its call in the table of keywords, and its task.
_CONFIGS = {
    "BitsAndBytesConfig": (QUANTIZATION, "sft"),
    "LoraConfig": (LORA, "sft"),
    **dict.fromkeys(("TrainingArguments", "Seq2SeqTrainingArguments"), (ARGUMENTS, "sft")),
    **{f"{each.title}Config": (ARGUMENTS, task) for task, each in OBJECTIVES.items()},
}
_LOADERS = re.compile(r"Auto(Liger\w+|Model\w*|PeftModel\w*)|\w+(For[A-Z]\w+|LMHeadModel)")
_PIPELINES = re.compile(r"transformers\.pipeline|sentence_transformers\.(\w+\.)?(SentenceTransformer|CrossEncoder)")
_TAKES_THE_CARD = re.compile(
    r"vllm\.(LLM|\w*Engine)\b.*|sglang\.Engine|bert_score\..*|lm_eval\..*evaluate|detoxify\.Detoxify|FlagEmbedding\..*"
    r"|.*\.HuggingFace(Embeddings|Pipeline)|(whisper|clip|open_clip|timm)\.(load|create)\w*|torch\.hub\.load"
)
_CHANGES_KERNELS = re.compile(
    r"torch\.(set_default_(dtype|device|tensor_type)|.*\.(sdpa?_kernel|enable_(flash|mem_efficient)_sdp))"
)
_IDLE_PATCHES = re.compile(
    r"torch\.(backends|_dynamo|_inductor|load|serialization)|.*(logg|_NAME$|tqdm|Callback|check_)"
)
_BF16 = ("is_bf16_supported", "is_bfloat16_supported", "is_torch_bf16_gpu_available")


def _suggested(py: Machine, method: str, call: Call) -> Value | None:
    """By an Optuna trial. The script is read with each value that bears on memory."""
    is_range = method == "suggest_int"
    named = call.named("name", *(("low", "high", "step") if is_range else ("choices",)))
    name, options = named.get("name", NONE).data, named.get("choices", NONE).data
    bounds = [named.get("low", NONE).data, named.get("high", NONE).data, named.get("step", Value(1)).data]
    if is_range and all(type(each) is int for each in bounds) and bounds[2] > 0 and REST not in named:
        numbers = range(bounds[0], bounds[1] + 1, bounds[2])[: MOST_READINGS + 1]
        options = [Value(each, call.spot) for each in numbers]
    if isinstance(name, str) and is_list(options) and 0 < len(options) <= MOST_READINGS:
        return py.pick(name, call.spot, list(options))
    return None


class Training(Library):
    def __init__(self, disk: Disk, environment: dict[str, Value]) -> None:
        self.circumstances, self._disk, self.environment, self.script = disk.circumstances, disk, environment, Script()
        self._loops = Loops(self.script, disk, environment)
        self._has_extension = self.asks_for_emulated_bf16 = False

    def is_installed(self, py: Machine, dotted: str) -> bool | None:
        root = dotted.partition(".")[0]
        self._has_extension |= root in extension_names()  # it patches is_bf16_supported
        return True if root in _INSTALLED else None

    def value(self, py: Machine, dotted: str) -> Value | None:
        return Value("cuda") if dotted == f"{CARD.dotted}.type" else None

    def is_known(self, module: str) -> bool:
        return module.partition(".")[0] in _HARMLESS

    def is_harmless(self, dotted: str) -> bool:
        return dotted.removeprefix(".").partition(".")[0] in _HARMLESS and not _OVERRIDES.fullmatch(dotted)

    def patched(self, py: Machine, dotted: str, value: Value, spot: Spot) -> None:
        if dotted.partition(".")[0] in FAMILY and not _IDLE_PATCHES.match(dotted):
            self.script.doubt(py, Name(dotted).last, spot, "replaces a part of the library")

    def tested(self, py: Machine, test: ast.expr) -> None:
        self._loops.tested(py, test)

    def assumed(self, py: Machine, test: ast.expr, holds: bool) -> None:
        lengths.assume(py, test, holds)

    def method(self, py: Machine, owner: Value, name: str, call: Call) -> Value | None:
        if name == "append":
            note_kept(py, self.script, call)
        return of_a_list(py, owner, name, call) if isinstance(owner.data, Items) else None

    def call(self, py: Machine, dotted: str, call: Call) -> Value | None:
        root, last = dotted.partition(".")[0], Name(dotted).last
        if root == "torch" and last != "backward" and (outputs := within(call.values, Output)):
            return computed_from(outputs, last, call.spot)
        if tensor := of_tensors(py, self.script, self._disk, dotted, call):
            return tensor
        if root == "PIL" and last in ("new", "resize"):
            size = call.named(*["mode"] * (last == "new"), "size").get("size")
            sides = plain_or(size)
            if size and isinstance(sides, list) and len(sides) == 2 and all(type(each) is int for each in sides):
                return Value(Picture(fields={"size": size}))
        if call.receiver:
            return self._of_an_unknown(py, dotted, call)
        if root in (*FAMILY, "datasets", "modelscope", "liger_kernel") or TRAINERS.fullmatch(dotted):
            found = self._of_the_card(py, dotted, call) or of_extension(py, self.script, dotted, call)
            found = found or self._made(py, dotted, call) or self._of_a_model(py, last, call)
            if found := found or of_data(py, self.script, self._disk, dotted, call):
                return found
        found = self._loops.call(py, dotted, call) or self._other(py, dotted, call) or of_tokens(py, dotted, call)
        if not found and could_change(dotted) and (models := within(call.values, Model)):
            py.escape(list(map(Value, models)), call.spot)
            return one_of(map(Value, models))
        return found

    def _of_an_unknown(self, py: Machine, dotted: str, call: Call) -> Value | None:
        """A method of a value that is not followed, which its name and its keywords may still give away."""
        last, named = Name(dotted).last, call.keywords
        assert call.receiver
        if last in ("suggest_categorical", "suggest_int"):
            return _suggested(py, last, call)
        if "max_length" in named and "truncation" in named:
            return encoded(py, self.script, last, call, None)
        if last in ("map", "with_transform", "filter") and not dotted.startswith(("pandas", "concurrent", "multi")):
            return Rows(call=call.spot).method(py, last, call) if not within([call.receiver], Rows) else None
        is_step = last == "backward" or dotted.endswith("GradScaler.step")
        return self._loops.call(py, dotted, call) if is_step else None

    def _of_the_card(self, py: Machine, dotted: str, call: Call) -> Value | None:
        capacity, last = self.circumstances.capacity, Name(dotted).last
        if last in _BF16:
            emulates = not self._has_extension and call.first("including_emulation").data is not False
            self.asks_for_emulated_bf16 |= emulates and not capacity.has_bf16
            return Value(capacity.has_bf16 or (emulates and self.circumstances.counts_emulated_bf16))
        if dotted == "torch.cuda.get_device_properties":
            size = card.total_bytes if (card := capacity.known_card) else capacity.free_bytes
            known = {"major": capacity.capability[0], "minor": capacity.capability[1], "total_memory": size}
            return Value(Thing("properties", {**wrapped(known).data, REST: any_number_of([])}))
        if dotted == "torch.cuda.set_per_process_memory_fraction":
            py.journal.store(self.script, "memory_fraction", call.first("fraction")._replace(spot=call.spot))
            return NONE
        if dotted == "torch.device":
            return call.first("device") if call.first("device").data == "cpu" else None
        if _CHANGES_KERNELS.fullmatch(dotted) and call.first("").data is not True:
            self.script.doubt(py, last, call.spot, "changes the kernels or the types of the whole process")
        facts: dict[str, object] = {"is_available": True, "device_count": self.circumstances.gpus}
        # AMD's drivers name one card in several ways, and scripts look for the maker in it.
        name = None if capacity.target and capacity.origin != "measured" else capacity.card
        facts |= {"get_device_capability": capacity.capability, "get_device_name": name or Unknown()}
        if dotted.startswith("torch.cuda.") and last in facts:
            return wrapped(facts[last])
        return Value(False) if re.fullmatch(r"torch\..*(mps|xpu)\.is_(available|built)", dotted) else None

    def _made(self, py: Machine, dotted: str, call: Call) -> Value | None:
        """By a class."""
        *_, owner, last = ["", *dotted.split(".")]
        if last in ("from_pretrained", "from_config"):
            return self._loaded(py, owner, call)
        if last == "GenerationConfig":
            return Value(Sampling(fields=call.named()))
        if TRAINERS.fullmatch(dotted):
            return Value(built(py, self.script, self.environment, last, call))
        if dotted.startswith("torch.nn.") and last == "Module" and call.subclass:
            return Value(Wrapper(call=call.spot, owner=Value(call.subclass)))
        if (last.endswith("Config") and last != "HfDeepSpeedConfig") or is_arguments(last):
            named = call.named(*["output_dir"] * is_arguments(last))
            if last in _CONFIGS and not call.subclass:  # a subclass has fields of its own
                named = with_doubts(_CONFIGS[last][0], named, call.spot, task=_CONFIGS[last][1])
            return Value(Settings(last, named, call.spot))
        if last in ("get_peft_config", "get_quantization_config") and dotted.startswith("trl."):
            return from_model_config(py, call.first("model_args"), call.spot, adapters="peft" in last)
        if last.startswith("apply_liger_kernel_to"):
            py.journal.store(self.script, "liger", Value(True, call.spot))
            return NONE
        return None

    def _loaded(self, py: Machine, loader: str, call: Call) -> Value | None:
        named, spot = call.named("model_name"), call.spot
        name = named.pop("pretrained_model_name_or_path", None) or named.get("model_name") or Value(Unknown(), spot)
        if loader.endswith(("Tokenizer", "TokenizerFast", "Processor")):
            fields = {key: each for key, each in named.items() if key in ("model_max_length", "max_pixels")}
            self.script.tokenizers.append(name)
            self.script.changes_tokenizer |= not _PLAIN_LOADING.issuperset(named)
            made = Value(Tokenizer(fields=fields, script=self.script), spot)
            if loader.endswith("Processor"):
                py.journal.store(self.script, "images", made)
            return made
        if loader in ("PeftConfig", "LoraConfig"):
            return self._adapters(py, name, spot)
        if loader.startswith("PeftModel"):
            named = call.named(MODEL, "model_id")
            model = model_in(py, self.script, named.get(MODEL, UNKNOWN), spot)
            return model.adapt(py, self._adapters(py, named.get("model_id", UNKNOWN), spot), call)
        if loader == "GenerationConfig":
            return Value(Sampling(fields=named))
        if loader.endswith("Config"):
            config = Config(call=spot)
            for key, value in (named | {"model_name": name}).items():
                config.assign(py, key, value, value.site or spot)
            return Value(config)
        if not _LOADERS.fullmatch(loader):
            return None
        named = with_doubts(LOADER, named, spot, [extension_for(loader) or PYTHON])
        if own := given(name, Config):  # from_config
            named, name = named | {"config": name}, own.fields.get("model_name", UNKNOWN)
        if "Peft" in loader:
            named["adapters"] = self._adapters(py, name, spot)
            name = named["adapters"].data.fields.get("base_model_name_or_path", name)
        return Value(loaded(py, self.script, loader.replace("Peft", ""), named | {"model_name": name}, spot))

    def _adapters(self, py: Machine, folder: Value, spot: Spot) -> Value:
        name = Value(f"{name_in(folder)}/adapter_config.json")
        path = self._disk.locate(name) if name_in(folder) else None
        text = self._disk.read(py, name) if path and self._disk.is_file(path) else UNKNOWN
        return saved_adapters(formats.loaded(py, text, "json", spot).data, spot)

    def _of_a_model(self, py: Machine, name: str, call: Call) -> Value | None:
        """peft's functions, and TRL's."""
        spot = call.spot
        if name == "get_peft_model":
            model = model_in(py, self.script, call.first(MODEL), spot)
            return model.adapt(py, call.named(MODEL, "peft_config").get("peft_config", UNKNOWN), call)
        if name in ("prepare_model_for_kbit_training", "prepare_model_for_int8_training"):
            named = call.named(MODEL, "use_gradient_checkpointing", "gradient_checkpointing_kwargs")
            model = model_in(py, self.script, call.first(MODEL), spot)
            py.journal.store(model, "prepared", Value(True, spot))
            if truth(enables := named.get("use_gradient_checkpointing", Value(True, spot))) is not False:
                model.checkpoint(py, enables, named.get("gradient_checkpointing_kwargs"))
            return Value(model)
        if name in ("setup_chat_format", "clone_chat_template"):
            model, is_chatml = model_in(py, self.script, call.first(MODEL), spot), name == "setup_chat_format"
            model.resize(py, call._replace(arguments=[]), Value(2 if is_chatml else Unknown()), is_added=True)
            self.script.changes_tokenizer = True
            tokenizer = call.named(MODEL, "tokenizer").get("tokenizer", UNKNOWN)
            return Value(Items([Value(model), tokenizer, *[UNKNOWN] * (not is_chatml)], "tuple"))
        if name == "create_reference_model":
            return model_in(py, self.script, call.first(MODEL), spot).method(py, "__deepcopy__", call)
        return call.first(MODEL) if name in ("unwrap_model", "extract_model_from_parallel") else None

    def _other(self, py: Machine, dotted: str, call: Call) -> Value | None:
        last, first, spot = Name(dotted).last, call.first(""), call.spot
        if dotted in ("hasattr", "isinstance") and len(call.arguments) == 2 and (model := given(first, Model)):
            asked = call.arguments[1].data
            name = "peft_config" if isinstance(asked, Name) and asked.last == "PeftModel" else asked
            return Value(Unknown() if (has := model.has(name)) is None else has)
        if dotted == "dataclasses.replace" and (settings := given(first, Settings)):
            return Value(Settings(settings.kind, settings.fields | call.keywords, spot))
        if last == "snapshot_download":
            return next(iter(call.arguments), None) or call.keywords.get("repo_id") or call.keywords.get("model_id")
        if last == "tqdm" and isinstance(first.data, Loader):
            return first
        if dotted in ("accelerate.notebook_launcher", "torch.multiprocessing.spawn"):
            return self._launched(py, last, call)
        if _PIPELINES.fullmatch(dotted):
            return self._pipeline(py, last, call)
        is_heavy_metric = dotted == "evaluate.load" and plain_or(first) in (
            "bertscore",
            "bleurt",
            "comet",
            "perplexity",
        )
        if is_heavy_metric or _TAKES_THE_CARD.fullmatch(dotted):
            model = loaded(
                py, self.script, last, {"model_name": UNKNOWN, "device": Value(0), "is_its_own": Value(True)}, spot
            )
            return Value(Pipeline(fields={MODEL: Value(model)}))
        return None

    def _launched(self, py: Machine, name: str, call: Call) -> Value:
        """Each process runs the function."""
        named = call.named(
            "function" if name != "spawn" else "fn", "args", "num_processes" if name != "spawn" else "nprocs"
        )
        count = named.get("num_processes") or named.get("nprocs")
        if count and count.data is not None:
            py.journal.store(self.script, "gpus", count)
        arguments = [*[UNKNOWN] * (name == "spawn"), *members_in(named.get("args"))]
        py.call(named.get("function") or named.get("fn") or UNKNOWN, Call(arguments, {}, call.spot))
        return NONE

    def _pipeline(self, py: Machine, name: str, call: Call) -> Value:
        """Each of them takes the card, unless it is told not to."""
        named = call.named("task", MODEL) if name == "pipeline" else call.named(MODEL)
        value = named.pop(MODEL, None) or named.get("model_name_or_path") or UNKNOWN
        usual = {key: each for key, each in call.keywords.items() if key in SIZING}
        if models := within([value], Model):
            models[0].place(py, call.spot)
            return Value(Pipeline(fields=usual | {MODEL: Value(models[0])}))
        more = named.get("model_kwargs", NONE).data
        named = {"device": Value(0)} | named | (more if isinstance(more, dict) else {}) | {"model_name": value}
        return Value(Pipeline(fields=usual | {MODEL: Value(loaded(py, self.script, name, named, call.spot))}))
