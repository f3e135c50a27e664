"""Fine-tunes a pretrained language model on the paragraphs of a text.

    python examples/finetune.py --dp 2                  # two threads
    torchrun --nproc-per-node 2 examples/finetune.py --dp 2
    mpirun -np 2 python examples/finetune.py --dp 2

No process ever holds the whole model. Run it again to go on from its last checkpoint.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import autopar
import torch
import transformers
from torch.utils.data import DataLoader, DistributedSampler

Batch = dict[str, torch.Tensor]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--text", type=Path, help="in UTF-8; by default Python's language reference")
    add("--output", type=Path, default=Path("finetuned"))
    add("--steps", type=int, default=100)
    add("--rows", type=int, default=4, help="of a step, in all processes together")
    add("--length", type=int, default=128, help="at which a paragraph is cut")
    add("--lr", type=float, default=1e-4)
    add("--every", type=int, default=50, help="steps between evaluations and checkpoints")
    add("--lora", type=int, default=0, metavar="RANK", help="train only adapters, with peft")
    add("--dp", type=int, default=1)
    add("--tp", type=int, default=1)
    add("--target", default="cpu", choices=["cpu", "cuda"])
    add("--compare", action="store_true", help="train in plain PyTorch too, without dropout")
    return parser.parse_args()


def with_adapters(model: Any, args: argparse.Namespace) -> Any:
    if not args.lora:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=args.lora))


def optimizer_for(model: Any, args: argparse.Namespace) -> tuple[Any, Any]:
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=args.lr)
    return optimizer, transformers.get_cosine_schedule_with_warmup(
        optimizer, args.steps // 10, args.steps
    )


def epochs(loader: DataLoader[Batch], start: int) -> Iterator[Batch]:
    """From batch number `start` on, epoch after epoch."""
    first, skipped = divmod(start, len(loader))
    for epoch in itertools.count(first):
        loader.sampler.set_epoch(epoch)
        yield from itertools.islice(loader, skipped if epoch == first else 0, None)


def main() -> None:
    args = parse_arguments()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = args.text.read_text("utf-8-sig") if args.text else "\n\n".join(topics.values())
    paragraphs = [" ".join(x.split()) for x in text.split("\n\n") if len(x.split()) > 8]
    held_out, training = paragraphs[: 2 * args.rows], paragraphs[2 * args.rows :]
    if len(training) < args.rows:
        raise SystemExit(f"the text needs at least {3 * args.rows} paragraphs")

    def collate(texts: list[str]) -> Batch:
        """Each batch is as long as its longest paragraph."""
        batch = tokenizer(
            texts,
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=args.length,
            return_tensors="pt",
        )
        ids, mask = batch["input_ids"], batch["attention_mask"]
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}

    def loader(texts: list[str], rank: int, ranks: int) -> DataLoader[Batch]:
        sampler = DistributedSampler(texts, ranks, rank, drop_last=True)
        return DataLoader(texts, max(args.rows // ranks, 1), sampler=sampler, collate_fn=collate)

    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False)
    with torch.device("meta"):
        model = with_adapters(
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), args
        )
    model.train(not args.compare)
    optimizer, scheduler = optimizer_for(model, args)
    trainer = autopar.parallelize(
        model,
        collate(training[: max(args.rows // args.dp, 2)]),
        optimizer=optimizer,
        weights=args.model,
        mesh={"dp": args.dp, "tp": args.tp},
        zero=3,
        clip_norm=1.0,
        target=args.target,
        local_batches=True,
        pad={"input_ids": tokenizer.pad_token_id, "attention_mask": 0, "labels": -100},
    )
    checkpoint = args.output / "checkpoint"
    if checkpoint.exists():
        trainer.load(checkpoint, scheduler=scheduler)
    own = trainer.data_rank, trainer.data_ranks
    batches = epochs(loader(training, *own), trainer.steps)
    plain = PlainLoop(args, trainer, epochs(loader(training, 0, 1), 0)) if args.compare else None

    def log(line: str) -> None:
        if trainer.rank == 0:
            print(line, flush=True)

    while trainer.steps < args.steps:
        loss = trainer.step(**next(batches))
        scheduler.step()
        beside = f"  PyTorch {plain.step():.5f}" if plain else ""
        norm = f"  norm {trainer.grad_norm:.3f}"
        log(f"step {trainer.steps}/{args.steps}  loss {loss:.5f}{beside}{norm}")
        if trainer.steps % args.every == 0 or trainer.steps == args.steps:
            losses = [trainer.evaluate(**x).loss.item() for x in loader(held_out, *own)]
            log(f"held-out loss {sum(losses) / len(losses):.5f}")
            trainer.save(checkpoint, scheduler=scheduler)
    trainer.save_pretrained(args.output)
    if trainer.rank == 0:
        tokenizer.save_pretrained(args.output)
    trainer.close()


class PlainLoop:
    """For --compare: the same steps on a whole model in this process."""

    def __init__(
        self, args: argparse.Namespace, trainer: autopar.Trainer, batches: Iterator[Batch]
    ) -> None:
        if trainer.steps:
            raise SystemExit("--compare starts from the beginning, so it needs a new --output")
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        self.model, self.batches = with_adapters(model, args).eval(), batches
        if args.lora:  # whose first values are random
            self.model.load_state_dict(trainer.state_dict())
        self.optimizer, self.scheduler = optimizer_for(self.model, args)

    def step(self) -> float:
        self.optimizer.zero_grad()
        loss = self.model(**next(self.batches)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()
        return float(loss.detach())


if __name__ == "__main__":
    main()
