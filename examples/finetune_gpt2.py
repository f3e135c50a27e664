"""Fine-tunes GPT-2 on a text, on four ranks: dp=2,tp=2.

    pip install . transformers
    python examples/finetune_gpt2.py --text my-book.txt --output my-gpt2

It also runs under `mpirun -np 4`.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import autopar
import torch
from tqdm import tqdm
from transformers import AutoTokenizer, GPT2LMHeadModel, get_cosine_schedule_with_warmup

# GPT-2 stores its weights [in, out]. The 50257 rows of the table, which lm_head shares, are cut
# into blocks of 25129 and 25128.
LAYOUTS = {
    "input_ids": ("dp", None),
    "*wte.weight": ("tp", None),
    "*c_attn.weight": (None, "tp"),
    "*c_fc.weight": (None, "tp"),
    "*c_proj.weight": ("tp", None),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    add("--text", type=Path, help="a UTF-8 file; by default, Python's language reference")
    add("--output", type=Path, default=Path("gpt2-finetuned"), help="a folder for from_pretrained")
    add("--steps", type=positive, default=50)
    add("--batch", type=positive, default=4, help="passages in a step")
    add("--length", type=positive, default=128, help="tokens in a passage")
    add("--lr", type=float, default=1e-4)
    add("--target", choices=["cpu", "cuda"], default="cpu")
    add("--compare", action="store_true", help="without dropout, print each loss beside PyTorch's")
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    try:
        text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
        args.output.mkdir(parents=True, exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = GPT2LMHeadModel.from_pretrained(args.model).train(not args.compare)
    except (OSError, UnicodeError) as error:
        parser.error(str(error))
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if not 2 <= args.length <= (most := min(len(tokens), model.config.n_positions)):
        parser.error(f"--length must be from 2 to {most} for this model and text")

    # Seeded, so that all processes under mpirun draw the same batches.
    passages, draws = tokens.unfold(0, args.length, 1), torch.Generator().manual_seed(0)
    starts = torch.randint(len(passages), (args.steps, args.batch), generator=draws)
    twin = copy.deepcopy(model) if args.compare else model
    optimizer, twin_optimizer = make_optimizer(model, args.lr), make_optimizer(twin, args.lr)
    scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 20, args.steps)

    ids = passages[starts[0]]
    trainer = autopar.parallelize(
        model,
        {"input_ids": ids, "labels": ids},
        optimizer=optimizer,
        mesh={"dp": 2, "tp": 2},
        shard=LAYOUTS,
        zero=1,
        clip_norm=1.0,
        target=args.target,
    )
    with tqdm(starts, unit="step", disable=trainer.rank > 0) as progress:
        for step, rows in enumerate(progress, 1):
            ids = passages[rows]
            loss = trainer.step(input_ids=ids, labels=ids)
            progress.set_postfix(loss=f"{loss:.3f}")
            if args.compare and trainer.rank == 0:
                eager = eager_step(twin, twin_optimizer, scheduler.get_last_lr()[0], ids)
                progress.write(f"step {step:3}  autopar {loss:.6f}  PyTorch {eager:.6f}")
            scheduler.step()

    model.load_state_dict(trainer.state_dict())
    if trainer.rank == 0:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        print(f"Load it with GPT2LMHeadModel.from_pretrained({str(args.output)!r})")


def make_optimizer(model: torch.nn.Module, lr: float) -> torch.optim.Optimizer:
    matrices = [weight for weight in model.parameters() if weight.dim() > 1]
    vectors = [weight for weight in model.parameters() if weight.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr=lr)


def eager_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, lr: float, ids: torch.Tensor
) -> float:
    for group in optimizer.param_groups:
        group["lr"] = lr
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.item())


if __name__ == "__main__":
    main()
