"""A `transformers.Trainer` whose steps autopar runs.

The loop, its data, callbacks and logs are transformers' own. The batches of one optimizer step, of
all processes, become one step of a plan, with an independent micro-batch for each accumulation.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from . import trainer
from .errors import Error
from .importer.inputs import Call
from .importer.outputs import loss_of
from .launchers import is_launched
from .pretrained.files import transformers_model

STATE_FOLDER = "autopar"  # in a checkpoint of transformers
ITEMS = "num_items_in_batch"
OWN_STRATEGY = "give the strategy as strategy="
REFUSED = {
    "fp16": "use bf16",
    "fp16_full_eval": "use bf16",
    "bf16_full_eval": "use bf16, which also evaluates in it",
    "torch_compile": "autopar compiles the step",
    "use_liger_kernel": "autopar makes its own kernels",
    "neftune_noise_alpha": "its noise cannot be traced",
    "auto_find_batch_size": "report() tells a plan's memory before it runs",
    "debug": "a step runs no hooks",
    "enable_jit_checkpoint": "all processes must save at the same step",
    "save_on_each_node": "all ranks write into one folder",
    "optim_target_modules": "its optimizers work in hooks",
    "fsdp": OWN_STRATEGY,
    "deepspeed": OWN_STRATEGY,
    "parallelism_config": OWN_STRATEGY,
}
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop")
PADDING = {"attention_mask": 0, "decoder_attention_mask": 0, "token_type_ids": 0, "position_ids": 0}
PADDING |= {"labels": -100, "shift_labels": -100}


def _check(args: Any) -> None:
    for name, reason in REFUSED.items():
        if getattr(args, name, None):
            raise Error(
                f"autopar.hf.Trainer cannot honour {name}={getattr(args, name)!r}: {reason}"
            )
    if (optim := getattr(args.optim, "value", args.optim)) not in OPTIMIZERS:
        raise Error(
            f"autopar.hf.Trainer cannot honour optim={optim!r}. It takes {', '.join(OPTIMIZERS)}, "
            "or any optimizer that can be traced as optimizers="
        )
    if args.world_size > 1 and not args.average_tokens_across_devices:
        raise Error("autopar.hf.Trainer cannot honour average_tokens_across_devices=False")


def _check_callbacks(callbacks: Sequence[Any]) -> None:
    for callback in callbacks:
        kind = callback.__class__
        if kind.on_pre_optimizer_step is not transformers.TrainerCallback.on_pre_optimizer_step:
            raise Error(
                f"autopar.hf.Trainer cannot honour {kind.__name__}.on_pre_optimizer_step(), since "
                "no Python runs between the gradients and the update. Use on_step_begin() or "
                "on_optimizer_step()"
            )


@dataclass(frozen=True)
class _Loss:
    """That of one micro-batch, as transformers' `compute_loss` makes it."""

    scale: int
    function: Callable[..., Tensor] | None
    passes_items: bool  # to the model

    def __call__(self, model: nn.Module, keywords: Mapping[str, Any]) -> Tensor:
        given = {k: x for k, x in keywords.items() if k != ITEMS or self.passes_items}
        if self.function is None:
            return loss_of(model(**given)) * self.scale
        labels = given.pop("labels", None)
        return (
            self.function(model(**given), labels, num_items_in_batch=keywords.get(ITEMS))
            * self.scale
        )


class _Stepped:
    """The optimizer as the loop sees it, after the plan has already made its step."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def step(self) -> None:
        pass


class _Evaluated:
    """The model as the loop of evaluation sees it."""

    def __init__(self, owner: "Trainer") -> None:
        self._owner, self.needs_only_loss = owner, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner.model, name)

    def eval(self) -> None:
        """evaluate() sets the mode, and gives it back."""

    def __call__(self, **inputs: Any) -> Any:
        return self._owner._output(inputs, self.needs_only_loss)


def _joined(name: str, parts: Sequence[Any], pad: Mapping[str, float]) -> Any:
    if not isinstance(parts[0], Tensor) or not parts[0].dim():
        return parts[0]
    shape = [max(sizes) for sizes in zip(*(x.shape for x in parts), strict=True)]
    padded = []
    for x in parts:
        lacking = [n - size for n, size in zip(shape[1:], x.shape[1:], strict=True)]
        if any(lacking) and name not in pad:
            raise Error(
                f"the batches of one step differ in the shape of '{name}'. Give a value that "
                "lengthens it without changing the loss, as strategy={'pad': {name: value}}"
            )
        widths = [n for each in reversed(lacking) for n in (0, each)]
        padded.append(F.pad(x, widths, value=pad[name]) if any(lacking) else x)
    return torch.cat([x.to(parts[0].device) for x in padded])


def _rows(batch: Mapping[str, Any]) -> int:
    return next(len(x) for x in batch.values() if isinstance(x, Tensor) and x.dim())


class Trainer(transformers.Trainer):
    """Takes `transformers.Trainer`'s arguments, and as `strategy` the keywords of `parallelize`.
    Without a mesh, each process or GPU is a rank of data parallelism."""

    optimizer: Any
    _created_lr_scheduler: bool

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *more: Any,
        strategy: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        args = args or transformers.TrainingArguments("tmp_trainer")
        if is_launched() and args.world_size == 1 and args.device.type == "cpu":
            args.use_cpu = True  # without which accelerate does not see the other processes
            vars(args).pop("_setup_devices", None)
        _check(args)
        self._strategy = dict(strategy or {})
        for name in {
            "optimizer",
            "local_batches",
            "outputs",
            "independent_micro_batches",
        } & self._strategy.keys():
            raise Error(f"autopar.hf.Trainer sets {name} itself, so strategy= cannot")
        for name in ("compute_loss", "training_step"):
            if getattr(type(self), name) is not getattr(Trainer, name):
                raise Error(
                    f"autopar.hf.Trainer cannot honour an override of {name}(), since a step runs "
                    "no Python. Give compute_loss_func=, or compute the loss in the model"
                )
        self._engine: trainer.Trainer | None = None
        self._resumed: str | None = None  # loaded once a batch has made the engine
        self._batches: list[Any] = []
        self._substeps = 0
        super().__init__(model, args, *more, **keywords)

    @property
    def engine(self) -> trainer.Trainer | None:
        """For explain() and report(), from the first batch on."""
        return self._engine

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The ranks hold it."""

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        return model if training else _Evaluated(self)

    def _torch_optimizer(self) -> torch.optim.Optimizer:
        if isinstance(self.optimizer, _Stepped):
            self.optimizer = self.optimizer.optimizer
        self.create_optimizer()
        self.optimizer = _Stepped(self.optimizer)
        return self.optimizer.optimizer

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> tuple[nn.Module, Any]:
        _check_callbacks(self.callback_handler.callbacks)
        optimizer = self._torch_optimizer()
        if self._engine and (
            self._engine._recipe.model is not self.model or self._engine_optimizer is not optimizer
        ):
            self._engine.close()
            self._engine = None
        if self._created_lr_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = None, False
        self.create_scheduler(max_steps, optimizer)
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        self.callback_handler.train_dataloader = train_dataloader
        return self.model, train_dataloader

    def _ready_engine(
        self, example: Mapping[str, Any], loss: _Loss, chunks: tuple[int, ...]
    ) -> trainer.Trainer:
        if self._engine is None:
            args, ranks = self.args, max(self.args.world_size, self.args.n_gpu)
            strategy = {
                "mesh": {"dp": ranks} if ranks > 1 else None,
                "target": args.device.type,
                "amp": "bf16" if args.bf16 else None,
                "clip_norm": args.max_grad_norm if args.max_grad_norm > 0 else None,
                "tf32": bool(args.tf32),
                "deterministic": args.full_determinism,
                "seed": args.seed,
                "timeout": args.ddp_timeout,
            }
            self._engine_optimizer = self._torch_optimizer()
            strategy |= self._strategy | {"optimizer": self._engine_optimizer}
            self._engine = trainer.parallelize(self.model, Call(example, loss, chunks), **strategy)
        if self._resumed:
            self._engine.load(self._resumed, scheduler=self.lr_scheduler)
            self._resumed = None
        return self._engine

    def _with_masks(self, batches: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
        """Texts of several lengths need one, to be padded."""
        lengths = {x["input_ids"].shape[1:] for x in batches if "input_ids" in x}
        takes_mask = "attention_mask" in inspect.signature(self.model.forward).parameters
        if len(lengths) < 2 or not takes_mask:
            return batches
        return [{"attention_mask": torch.ones_like(x["input_ids"]), **x} for x in batches]

    def _whole(self, batches: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[int]]:
        """Those of all processes as one, and the rows of each."""
        if self.args.world_size > 1:
            own = [pytree.tree_map_only(Tensor, Tensor.cpu, dict(x)) for x in batches]
            batches = [x for turn in zip(*gather_object([own]), strict=True) for x in turn]
        batches = self._with_masks(batches)
        config = getattr(self.model, "config", None)
        ids = dict.fromkeys(
            ("input_ids", "decoder_input_ids"), getattr(config, "pad_token_id", 0) or 0
        )
        pad = (PADDING | ids if "attention_mask" in batches[0] else {}) | dict(
            self._strategy.get("pad") or {}
        )
        whole = {name: _joined(name, [x[name] for x in batches], pad) for name in batches[0]}
        return whole, list(map(_rows, batches))

    def _loss(self, count: int, items: Any) -> _Loss:
        function = self.compute_loss_func
        if function is None and self.label_smoother is not None:
            name = type(transformers_model(self.model)[1]).__name__
            shifts = name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
            function = _smoothed(self.label_smoother.epsilon, shifts)
        is_summed = self.compute_loss_func or (self.model_accepts_loss_kwargs and items is not None)
        return _Loss(count if is_summed else 1, function, self.model_accepts_loss_kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        self._batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self._substeps = 0
        return self._batches, items

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        """The last of an accumulation's calls does the work of all."""
        self._substeps += 1
        if self._substeps < len(self._batches):
            return torch.zeros((), device=self.args.device)
        self.model.train()
        batches = self._batches if self._substeps == len(self._batches) else [inputs]
        whole, rows = self._whole(batches)
        if num_items_in_batch is not None:
            whole[ITEMS] = torch.as_tensor(num_items_in_batch).flatten()[0]
        world, loss = self.args.world_size, self._loss(len(batches), num_items_in_batch)
        chunks = tuple(sum(rows[i : i + world]) for i in range(0, len(rows), world))
        chunks = chunks if len(chunks) > 1 else ()
        value = self._ready_engine(whole, loss, chunks)._train(Call(whole, loss, chunks))
        return torch.tensor(value, device=self.args.device)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The plan has clipped."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> float | None:
        return self._engine.grad_norm if self._engine else None

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        model = _Evaluated(self)
        model.needs_only_loss = prediction_loss_only and not (
            self.compute_loss_func or self.label_smoother
        )
        if self._engine is None and self.label_names and all(x in inputs for x in self.label_names):
            self._ready_engine(self._whole([inputs])[0], self._loss(1, None), ())
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def _output(self, inputs: dict[str, Any], needs_only_loss: bool) -> Any:
        """For this process's rows."""
        if self._engine is None:  # with no labels there is no step to compile
            device = next(self.model.parameters()).device
            return self.model.eval()(**pytree.tree_map_only(Tensor, lambda x: x.to(device), inputs))
        whole, rows = self._whole([inputs])
        if ITEMS in whole:
            whole[ITEMS] = torch.as_tensor(inputs[ITEMS]).flatten()[0]
        engine = self._ready_engine(whole, self._loss(1, None), ())
        is_loss = needs_only_loss and hasattr(self.model, "config") and "labels" in whole
        output = engine._evaluate(whole, ("loss",) if is_loss else ())
        first, processes = sum(rows[: self.args.process_index]), self.args.world_size
        last = first + rows[self.args.process_index]

        def own(x: Tensor) -> Tensor:
            if not x.dim() and ITEMS in whole:  # transformers takes it for a share
                x = x / max(processes, self.args.n_gpu)
            return (x[first:last] if x.shape[:1] == (sum(rows),) else x).to(self.args.device)

        return pytree.tree_map_only(Tensor, own, output)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._engine is None:
            return super().save_model(output_dir, _internal_call)  # type: ignore[no-any-return]
        folder = output_dir or self.args.output_dir
        self._engine.save_pretrained(folder)
        if self.args.should_save:
            if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                processor.save_pretrained(folder)
            torch.save(self.args, os.path.join(folder, transformers.trainer.TRAINING_ARGS_NAME))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """It replaces a checkpoint of the same step, as transformers does."""
        if self._engine:
            self._engine.save(
                os.path.join(output_dir, STATE_FOLDER), scheduler=self.lr_scheduler, overwrite=True
            )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not any(x.is_meta for x in self.model.parameters()):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif not os.path.isdir(os.path.join(resume_from_checkpoint, STATE_FOLDER)):
            self._strategy["weights"] = resume_from_checkpoint

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and os.path.isdir(folder := os.path.join(checkpoint, STATE_FOLDER)):
            self._resumed = folder
        else:
            super()._load_optimizer_and_scheduler(checkpoint)


@functools.cache
def _smoothed(epsilon: float, shifts: bool) -> Callable[..., Tensor]:
    """One object for one loss, so that its trace is kept."""
    return functools.partial(
        transformers.trainer_pt_utils.LabelSmoother(epsilon), shift_labels=shifts
    )
