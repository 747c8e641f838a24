"""`TrainingArguments`: what a run is asked to do."""

import dataclasses
import importlib.util
import json
import math
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from enum import Enum, StrEnum
from typing import TYPE_CHECKING, Any, Self

from orchestra.core import _curves, unsupported
from orchestra.support import checks, launcher, logger, plugins, require, sandbox, urls

if TYPE_CHECKING:
    Keywords = dict[str, Any]
else:  # HfArgumentParser then passes on the JSON text of a command line
    Keywords = dict[str, Any] | str


class IntervalStrategy(StrEnum):
    """When to log, evaluate or save."""

    NO = "no"
    STEPS = "steps"
    EPOCH = "epoch"


SAVE_BEST = "best"
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
_MINIMUM_OF_INTS = {
    "max_steps": -1,
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "dataloader_num_workers": 0,
    "ddp_timeout": 1,
}
_MAXIMUM_OF_NUMBERS = {
    "num_train_epochs": math.inf,
    "learning_rate": math.inf,
    "weight_decay": math.inf,
    "adam_beta1": 1,
    "adam_beta2": 1,
    "adam_epsilon": math.inf,
    "max_grad_norm": math.inf,
    "eval_delay": math.inf,
    "warmup_ratio": 1,
}
_FLAGS = (
    "dataloader_drop_last",
    "logging_first_step",
    "disable_tqdm",
    "eval_on_start",
    "load_best_model_at_end",
    "ignore_data_skip",
    "full_determinism",
    "dataloader_pin_memory",
    "remove_unused_columns",
    "use_cpu",
    "bf16",
    "fp16",
    "torch_compile",
    "gradient_checkpointing",
    "save_async",
    "fsdp",
    "rank_invariant",
)
_DURATIONS = ("save_every_seconds", "time_limit_seconds")
OPERATIONAL_ARGUMENTS = ("save_async", *_DURATIONS, "ddp_timeout", "on_divergence")
"""These say how a run is carried out, so a change of one is no part of its history."""
_OF_RANKS = ("world_size", "gradient_accumulation_steps", "fsdp", "ddp_backend")
_OPTIONAL_FLAGS = ("greater_is_better", "restore_callback_states_from_checkpoint")


@dataclasses.dataclass
class TrainingArguments:
    """The settings of a run, under the names that Transformers gives them.

    A *step* is one update of the weights. A *strategy* is `"no"`, `"steps"` or `"epoch"`. An
    *interval* is a whole number of steps, or a fraction of the run if it is below 1.

    Args:
        output_dir: The run folder, which gets the checkpoints and the journal. It may be an
            `s3://`, `gs://` or `az://` URL; the attribute is then a local working folder.
        num_train_epochs: How many times to go through the training data. It may be a fraction.
        max_steps: If positive, train for this many steps and ignore `num_train_epochs`. Data
            without a length needs it.
        per_device_train_batch_size: The rows in a training batch, on each rank.
        per_device_eval_batch_size: The rows in an evaluation batch, on each rank.
        gradient_accumulation_steps: How many batches add their gradients to one step.
        global_train_batch_size: The rows in a step, over all ranks. Give it in place of
            `gradient_accumulation_steps`, which then follows the number of ranks. It must be a
            multiple of `per_device_train_batch_size`, but the ranks need not divide it.
        dataloader_drop_last: Drop an epoch's last batch if it is short. Evaluation always sees
            every row.
        dataloader_num_workers: Load data ahead in this many processes for each stage that has no
            workers of its own, and for the collator. Their code must remember nothing from one
            row to the next.
        dataloader_pin_memory: Pin batches, so that copying them to a GPU overlaps with computing.
        remove_unused_columns: Leave out the columns that a torch model's `forward` does not name.
        label_names: The columns that are labels. By default `labels`, or the label arguments of a
            Transformers model's `forward`.
        seed: Seeds the order of the data, the model's random draws and evaluation. It does not
            seed the initial weights: call `set_seed` before you build the model. After that call,
            an `orchestra.dataset` pipeline takes its order from that seed, and not from this one.
        full_determinism: Ask torch, cuDNN and flash-attn for deterministic kernels. An exact
            resume on a GPU usually needs this.
        use_cpu: Stay on the CPU even if there is a GPU.
        bf16: Run the model under bfloat16 autocast. Its outputs are float32.
        fp16: Run the model under float16 autocast, with a loss scaler. A step that overflows
            changes neither the weights nor the schedule.
        torch_compile: Run the model through `torch.compile`, with `dynamic=True`.
        torch_compile_backend: The backend for `torch.compile`. It turns `torch_compile` on.
        gradient_checkpointing: Save memory by recomputing a Transformers model's activations.
        gradient_checkpointing_kwargs: Keywords for that. By default it is not reentrant.
        fsdp: Under `torchrun`, shard the model over the ranks with FSDP2, in place of DDP.
        rank_invariant: Give the same bits on any number of ranks, one included, with or without
            `fsdp`. It is for a torch model, and goes with `global_train_batch_size`. A run keeps
            the setting that it began with.
        ddp_backend: The `torch.distributed` backend, such as `"gloo"`. By default it is chosen
            for the device.
        ddp_timeout: How many seconds a rank waits for the others before it fails.
        optim: The default optimiser: `"adamw_torch"`, `"adamw_torch_fused"`, `"sgd"`,
            `"adagrad"` or `"rmsprop"`. A `NumpyModel` has only the first and `"sgd"`. For any
            other, give the Trainer `optimizers`.
        learning_rate: The default optimiser's rate, which the schedule scales.
        weight_decay: The default optimiser's weight decay. Biases and norms get none.
        adam_beta1: How slowly AdamW's mean of the gradients changes.
        adam_beta2: How slowly AdamW's mean of the squared gradients changes.
        adam_epsilon: What AdamW adds to its denominator.
        max_grad_norm: Clip the gradients to this norm. 0 turns clipping off.
        lr_scheduler_type: How the rate changes after the warm-up: `"linear"`, `"constant"`,
            `"constant_with_warmup"`, `"cosine"`, `"cosine_with_restarts"`,
            `"cosine_with_min_lr"`, `"polynomial"`, `"inverse_sqrt"` or `"reduce_lr_on_plateau"`.
        lr_scheduler_kwargs: The schedule's own settings, such as `{"min_lr": 1e-5}`.
        warmup_steps: The interval over which the rate rises from 0.
        warmup_ratio: The warm-up as a fraction of the run. Give this or `warmup_steps`.
        logging_strategy: The strategy for logging the loss, the gradient norm and the rate.
        logging_steps: The interval between logs, under the strategy `"steps"`.
        logging_first_step: Also log after the first step.
        disable_tqdm: Print each log as a line, without a progress bar.
        report_to: The trackers to write to: `"csv"`, `"tensorboard"`, `"mlflow"`, `"wandb"`, a
            plugin's name, or a list of those.
        run_name: The run's name in MLflow and W&B. By default the folder's name.
        eval_strategy: The strategy for evaluating on `eval_dataset`.
        eval_steps: The interval between evaluations. By default `logging_steps`.
        eval_delay: Do not evaluate before this step, or before this epoch under `"epoch"`.
        eval_on_start: Also evaluate once before the first step.
        eval_accumulation_steps: How many batches' outputs stay on the device before they move to
            the CPU. None is 1.
        save_strategy: The strategy for saving checkpoints, or `"best"` to save each new best
            model. `"steps"` also saves the last step.
        save_steps: The interval between checkpoints, under the strategy `"steps"`.
        save_total_limit: Delete the oldest checkpoints beyond this many. The newest and the best
            are always kept.
        save_async: Write checkpoints on a thread. Training waits only while the state is copied,
            and the copy takes one checkpoint's worth of memory.
        save_every_seconds: Also save whenever this long has passed since the last save.
            `"auto"` sets the time from the cost of a save and the run's kills so far.
        time_limit_seconds: After this long, save and exit with the status 124.
        load_best_model_at_end: End with the weights of the best evaluation. Saves must then
            follow evaluations, so give both the same strategy, or use `save_strategy="best"`.
        metric_for_best_model: The evaluation metric that decides which model is best, with or
            without `eval_` in front. It is `"loss"` by default under `load_best_model_at_end`.
        greater_is_better: Whether that metric should rise. By default it should, unless its name
            ends in `loss`.
        on_divergence: What a resume does if it finds that it differs from the interrupted run:
            `"warn"`, or `"raise"` a `DivergenceError`.
        ignore_data_skip: On a resume, start the epoch's data afresh. This accepts changed data or
            another batch size, and the resume is no longer exact.
        restore_callback_states_from_checkpoint: None restores each callback's state in place,
            which is the only exact choice. True replaces the callbacks with new ones, as
            Transformers does. False restores nothing.

    Raises:
        TypeError: An argument is unknown or has the wrong type. For one that only Transformers
            has, the message says what to use instead.
        ValueError: A value is out of range, or two arguments contradict each other.

    Examples:
        >>> from orchestra import TrainingArguments
        >>> args = TrainingArguments("runs/mine", max_steps=1000, warmup_steps=0.1)
        >>> args.get_warmup_steps(args.max_steps)
        100
    """

    output_dir: str = "trainer_output"
    _: dataclasses.KW_ONLY

    num_train_epochs: float = 3.0
    max_steps: int = -1
    per_device_train_batch_size: int = 8
    per_device_eval_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    global_train_batch_size: int | None = None
    dataloader_drop_last: bool = False
    dataloader_num_workers: int = 0
    dataloader_pin_memory: bool = True
    remove_unused_columns: bool = True
    label_names: list[str] | None = None
    seed: int = 42
    full_determinism: bool = False

    use_cpu: bool = False
    bf16: bool = False
    fp16: bool = False
    torch_compile: bool = False
    torch_compile_backend: str | None = None
    gradient_checkpointing: bool = False
    gradient_checkpointing_kwargs: Keywords | None = None

    fsdp: bool = False
    rank_invariant: bool = False
    ddp_backend: str | None = None
    ddp_timeout: int = 1800

    optim: str = "adamw_torch"
    learning_rate: float = 5e-5
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: Keywords | None = None
    warmup_steps: float = 0
    warmup_ratio: float = 0.0

    logging_strategy: IntervalStrategy | str = "steps"
    logging_steps: float = 500
    logging_first_step: bool = False
    disable_tqdm: bool = False
    report_to: list[str] | None | str = "none"  # noqa: RUF036  HfArgumentParser needs this order
    run_name: str | None = None

    eval_strategy: IntervalStrategy | str = "no"
    eval_steps: float | None = None
    eval_delay: float = 0
    eval_on_start: bool = False
    eval_accumulation_steps: int | None = None

    save_strategy: str = "steps"
    save_steps: float = 500
    save_total_limit: int | None = None
    save_async: bool = False
    save_every_seconds: float | str | None = None
    time_limit_seconds: float | None = None
    load_best_model_at_end: bool = False
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None

    on_divergence: str = "warn"
    ignore_data_skip: bool = False
    restore_callback_states_from_checkpoint: bool | None = None

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        # A subclass with a hand-written constructor decides for itself what it takes.
        if "__dataclass_fields__" in vars(cls):
            for name in keywords:
                if name not in known:
                    instead = unsupported.argument_alternative(name)
                    hint = f" {instead}" if instead else checks.suggestion(name, known)
                    raise TypeError(
                        f"{cls.__name__} has no argument {name!r}.{hint or ' Remove it.'}"
                    )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._check_single_values()
        self._check_names()
        self._settle_accumulation()
        self._settle_strategies()
        self._settle_optimization()
        self._settle_best_model()
        self._take_own_gpu()

    def __setattr__(self, name: str, value: Any) -> None:
        """A URL becomes its working folder, so that what is written there reaches the bucket."""
        is_url = name == "output_dir" and isinstance(value, str | os.PathLike) and urls.parse(value)
        super().__setattr__(name, urls.to_local(value) if is_url else value)

    if sandbox.is_on and not TYPE_CHECKING:  # it would slow every step of other runs

        def __getattribute__(self, name: str) -> Any:
            # On reading, since there are many ways to assign it, and a subclass may declare it.
            value = super().__getattribute__(name)
            return sandbox.current.to_write(value) if name == "output_dir" else value

    # Transformers' callbacks and subclasses read these.
    @property
    def world_size(self) -> int:
        """The number of ranks, which is 1 without a launcher such as `torchrun`."""
        return launcher.world_size()

    @property
    def process_index(self) -> int:
        """This process's rank, from 0."""
        return launcher.rank()

    @property
    def local_process_index(self) -> int:
        """This process's rank among those on its machine."""
        return launcher.local_rank()

    @property
    def should_log(self) -> bool:
        """Whether this is rank 0, which writes the logs and the files."""
        return self.process_index == 0

    should_save = should_log

    @property
    def train_batch_size(self) -> int:
        """Another name for `per_device_train_batch_size`."""
        return self.per_device_train_batch_size

    @property
    def eval_batch_size(self) -> int:
        """Another name for `per_device_eval_batch_size`."""
        return self.per_device_eval_batch_size

    @property
    def device(self) -> Any:
        """The `torch.device` that a model which is on the CPU is moved to."""
        torch = require("torch", extra="torch", needed_by="TrainingArguments.device")
        uses_cuda = not self.use_cpu and torch.cuda.is_available()
        if not uses_cuda:
            return torch.device("cpu")
        if self.world_size == 1:
            return torch.device("cuda", torch.cuda.current_device())
        # A launcher may show each rank only its own GPU.
        return torch.device("cuda", self.local_process_index % torch.cuda.device_count())

    @property
    def n_gpu(self) -> int:
        """1 if this process trains on a GPU, and otherwise 0."""
        return int(self.device.type == "cuda")

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """Return `warmup_steps`, or if that is 0 or a fraction, its share of the run."""
        if self.warmup_steps >= 1:
            return int(self.warmup_steps)
        return math.ceil(num_training_steps * (self.warmup_steps or self.warmup_ratio))

    def to_json_string(self) -> str:
        """Return `to_dict()` as indented JSON."""
        return json.dumps(self.to_dict(), indent=2, default=repr)

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments by name, with strategies as their strings."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: v.value if isinstance(v, Enum) else v for name, v in values.items()}

    def _take_own_gpu(self) -> None:
        """Or a script's `.cuda()` before `Trainer()` would put every rank's model on GPU 0."""
        if self.local_process_index and importlib.util.find_spec("torch"):
            torch, device = importlib.import_module("torch"), self.device
            # The script may have chosen one itself.
            if device.type == "cuda" and torch.cuda.current_device() == 0:
                torch.cuda.set_device(device)

    def _check_single_values(self) -> None:
        if not isinstance(self.output_dir, str | os.PathLike) or not os.fspath(self.output_dir):
            raise TypeError(f"output_dir must be a folder's path, but got {self.output_dir!r}.")
        self.output_dir = os.path.expanduser(self.output_dir)
        self.seed = checks.whole("seed", self.seed, 0, checks.MAX_SEED)
        for name, minimum in _MINIMUM_OF_INTS.items():
            setattr(self, name, checks.whole(name, getattr(self, name), minimum))
        for name, maximum in _MAXIMUM_OF_NUMBERS.items():
            setattr(self, name, checks.number(name, getattr(self, name), 0, maximum))
        for name in _FLAGS + _OPTIONAL_FLAGS:
            if name in _FLAGS or getattr(self, name) is not None:
                checks.flag(name, getattr(self, name))
        if isinstance(text := self.save_every_seconds, str) and text != "auto":
            try:  # HfArgumentParser passes on the text of a command line
                self.save_every_seconds = float(text)
            except ValueError:
                problem = f'save_every_seconds is {text!r}. Give seconds, or "auto".'
                raise ValueError(problem) from None
        for name in ["time_limit_seconds"] if self.save_every_seconds == "auto" else _DURATIONS:
            if getattr(self, name) is not None:
                setattr(self, name, checks.number(name, getattr(self, name), 0, math.inf))
                if getattr(self, name) == 0:
                    raise ValueError(f"{name} is 0. Give a positive time, or None to turn it off.")
        if self.save_total_limit is not None:
            self.save_total_limit = checks.whole("save_total_limit", self.save_total_limit)
        if self.max_steps <= 0 and not 0 < self.num_train_epochs < math.inf:
            raise ValueError(
                f"num_train_epochs={self.num_train_epochs} gives the run no length. "
                "Set it, or max_steps, to a positive number."
            )
        if self.eval_accumulation_steps is not None:
            checks.whole("eval_accumulation_steps", self.eval_accumulation_steps, 1)
        if self.on_divergence not in ("warn", "raise"):
            raise ValueError(
                f"on_divergence must be 'warn' or 'raise', not {self.on_divergence!r}."
            )
        if self.bf16 and self.fp16:
            raise ValueError("bf16 and fp16 are both set. Choose one.")

    def _check_names(self) -> None:
        for name in ("run_name", "torch_compile_backend", "ddp_backend"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a string, but got {value!r}.")
        for name in ("lr_scheduler_kwargs", "gradient_checkpointing_kwargs"):
            with suppress(TypeError, ValueError):
                setattr(self, name, json.loads(getattr(self, name)))
            if not isinstance(value := getattr(self, name), dict | None):
                raise TypeError(f"{name} must be a dict, or one in JSON, but got {value!r}.")
        if self.gradient_checkpointing_kwargs and not self.gradient_checkpointing:
            logger.warning(
                "gradient_checkpointing_kwargs has no effect without gradient_checkpointing."
            )
        self.torch_compile |= self.torch_compile_backend is not None
        if self.label_names is not None:
            self.label_names = _strings("label_names", self.label_names)
        tracker_names(self)

    def _settle_accumulation(self) -> None:
        if self.global_train_batch_size is None:
            return
        rows = checks.whole("global_train_batch_size", self.global_train_batch_size, 1)
        self.global_train_batch_size = rows
        rounds = -(-batches_a_step(self) // self.world_size)
        if self.gradient_accumulation_steps not in (1, rounds):
            raise ValueError(
                f"gradient_accumulation_steps is {self.gradient_accumulation_steps}, but "
                f"global_train_batch_size={rows} makes it {rounds}. Give only one of them."
            )
        self.gradient_accumulation_steps = rounds

    def _settle_optimization(self) -> None:
        self.optim = _choice("optim", self.optim, _OPTIMIZERS)
        self.lr_scheduler_type = _choice("lr_scheduler_type", self.lr_scheduler_type, _curves.KINDS)
        _curves.settings_for(self.lr_scheduler_type, self.lr_scheduler_kwargs)
        self.warmup_steps = _interval("warmup", self.warmup_steps, None)
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio are both set. Choose one.")
        if self.lr_scheduler_type == _curves.PLATEAU:
            if self.eval_strategy == IntervalStrategy.NO:
                raise ValueError(f"{_curves.PLATEAU} follows evaluations. Set eval_strategy.")
            if self.warmup_steps or self.warmup_ratio:
                raise ValueError(f"{_curves.PLATEAU} has no warm-up. Remove that setting.")
            self.metric_for_best_model = self.metric_for_best_model or "loss"

    def _settle_strategies(self) -> None:
        self.logging_strategy = _strategy("logging_strategy", self.logging_strategy)
        self.eval_strategy = _strategy("eval_strategy", self.eval_strategy)
        if self.save_strategy != SAVE_BEST:
            self.save_strategy = _strategy("save_strategy", self.save_strategy, SAVE_BEST)
        self.logging_steps = _interval("logging", self.logging_steps, self.logging_strategy)
        self.save_steps = _interval("save", self.save_steps, self.save_strategy)
        if self.eval_strategy == IntervalStrategy.STEPS and not self.eval_steps:
            self.eval_steps = self.logging_steps
        if self.eval_steps is not None:
            self.eval_steps = _interval("eval", self.eval_steps, self.eval_strategy)

    def _settle_best_model(self) -> None:
        if self.load_best_model_at_end:
            self._check_that_evaluations_get_saved()
            if self.metric_for_best_model is None:
                self.metric_for_best_model = "loss"
        if not isinstance(self.metric_for_best_model, str | None):
            raise TypeError(
                "metric_for_best_model must be a metric's name, "
                f"but got {self.metric_for_best_model!r}."
            )
        if self.metric_for_best_model is not None and self.greater_is_better is None:
            self.greater_is_better = not self.metric_for_best_model.endswith("loss")

    def _check_that_evaluations_get_saved(self) -> None:
        if self.save_strategy == SAVE_BEST:
            return
        if self.save_strategy != self.eval_strategy:
            raise ValueError(
                "load_best_model_at_end needs saves to follow evaluations, but save_strategy is "
                f"'{self.save_strategy}' and eval_strategy is '{self.eval_strategy}'. "
                "Make them the same, or use save_strategy='best'."
            )
        if self.save_strategy == IntervalStrategy.STEPS and self.eval_steps:
            ratio = self.save_steps / self.eval_steps
            same_unit = (self.save_steps < 1) == (self.eval_steps < 1)
            if not (same_unit and math.isclose(ratio, round(ratio), rel_tol=1e-12)):
                raise ValueError(
                    f"load_best_model_at_end needs save_steps ({self.save_steps}) to be a "
                    f"multiple of eval_steps ({self.eval_steps}), with both in steps or both as "
                    "fractions. Change one of them, or use save_strategy='best'."
                )


def batches_a_step(args: TrainingArguments) -> int:
    """Return how many per-device batches make one step, over all ranks."""
    # An adopted trainer has Transformers' arguments.
    if (rows := getattr(args, "global_train_batch_size", None)) is None:
        return args.gradient_accumulation_steps * args.world_size
    count, rest = divmod(rows, size := args.per_device_train_batch_size)
    if rest:
        raise ValueError(
            f"global_train_batch_size={rows} is no whole number of batches of "
            f"per_device_train_batch_size={size}. Use a multiple, such as {rows + size - rest}."
        )
    return int(count)


def operational_in(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of those recorded arguments whose change is no part of the run's history."""
    return OPERATIONAL_ARGUMENTS + _OF_RANKS * bool(arguments.get("rank_invariant"))


def watched_metric(args: TrainingArguments) -> str | None:
    """Return the key of the evaluation metric that decides which model is best."""
    name = args.metric_for_best_model
    return name if name is None or name.startswith("eval_") else f"eval_{name}"


def tracker_names(args: TrainingArguments) -> list[str]:
    given = [args.report_to] if isinstance(args.report_to, str) else args.report_to or []
    names = [name for name in dict.fromkeys(_strings("report_to", given)) if name != "none"]
    if "all" in names:
        raise ValueError(
            "report_to='all' would start whatever is installed. Name the trackers. "
            f"{unsupported.ADOPT}"
        )
    for name in names:
        plugins.require_known(
            name, "report_to", f" {unsupported.ADOPT}" * (name in unsupported.TRACKERS)
        )
    return names


def _strings(name: str, value: object) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
        raise TypeError(f"{name} must be a list of names, but got {value!r}.")
    return list(value)


def _choice(name: str, value: Any, choices: Collection[str]) -> str:
    text = value.value if isinstance(value, Enum) else value
    if not isinstance(text, str) or text not in choices:
        raise ValueError(
            f"{name} must be one of {', '.join(choices)}, but got {text!r}. For another, give the "
            f"Trainer optimizers=(optimizer, scheduler). {unsupported.ADOPT}"
        )
    return text


def _strategy(name: str, value: str, *also: str) -> IntervalStrategy:
    try:
        return IntervalStrategy(value)
    except ValueError:
        choices = [*(member.value for member in IntervalStrategy), *also]
        raise ValueError(f"{name} must be one of {choices}, but got {value!r}.") from None


def _interval(activity: str, value: float, strategy: str | None) -> float:
    name = f"{activity}_steps"
    value = checks.number(name, value)
    if value == 0 and strategy == IntervalStrategy.STEPS:
        raise ValueError(
            f"{name} is 0, but {activity}_strategy is 'steps'. "
            f"Give a positive interval, or {activity}_strategy='no'."
        )
    if value > 1 and value % 1 != 0:
        raise ValueError(
            f"{name} must be a whole number of steps, or a fraction of the run below 1, "
            f"but got {value}."
        )
    return int(value) if value >= 1 else value
