"""Fine-tunes a hybrid model on a text, and generates from it. Needs transformers.

On a GPU:            python examples/finetune.py --model Qwen/Qwen3.5-0.8B
Tiny, without one:   TRITON_INTERPRET=1 python examples/finetune.py

Without --model, a small Qwen3.5 starts from random weights, and reads bytes. With --stock
the model is not accelerated, which should give the same losses.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import kernfit

TEXT = "A kernel cut to fit runs fast. "


def small_model(head_size: int) -> Any:
    config = transformers.Qwen3_5TextConfig(
        vocab_size=384,
        hidden_size=2 * head_size,
        intermediate_size=4 * head_size,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=head_size,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=head_size,
        linear_value_head_dim=head_size,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def train(
    model: Any, tokens: torch.Tensor, steps: int, batch: int, length: int, rate: float
) -> None:
    windows = tokens.repeat(2 + length // len(tokens)).unfold(0, length, 1)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate)
    for step in range(steps):
        ids = windows[torch.randint(len(windows), [batch])].to(model.device)
        with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):
            loss = model(ids, labels=ids, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step:4}  loss {loss.item():.4f}")


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a name on Hugging Face, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--steps", type=int, default=200 if gpu else 100)
    parser.add_argument("--batch", type=int, default=4 if gpu else 1)
    parser.add_argument("--length", type=int, default=512 if gpu else 32)
    parser.add_argument("--stock", action="store_true", help="do not accelerate")
    args = parser.parse_args()

    torch.manual_seed(0)
    model: Any
    tokenizer: Any
    if args.model:
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, rate = load(args.model, dtype=torch.float32), 1e-5
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    else:
        model, rate = small_model(128 if gpu else 16), 1e-3
        tokenizer = transformers.ByT5Tokenizer()
    model.to("cuda" if gpu else "cpu")
    if not args.stock:
        kernfit.accelerate(model)

    text = args.text.read_text("utf-8-sig") if args.text else TEXT
    tokens = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
    if not len(tokens):
        parser.error(f"{args.text} is empty")
    train(model, tokens, args.steps, args.batch, args.length, rate)
    prompt = tokens[None, :8].to(model.device)
    ids = model.eval().generate(prompt, max_new_tokens=16, do_sample=False)
    print(tokenizer.decode(ids[0]))


if __name__ == "__main__":
    main()
