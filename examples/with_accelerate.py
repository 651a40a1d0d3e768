"""A loop on Accelerate, whose body is a stock one. Kill any replica, and the others go on.

lighthouse-run --replicas 2 examples/with_accelerate.py --output-dir /tmp/with-accelerate
"""

import torch
from char_model import Text, Transformer, digest, framework_flags

from lighthouse_client.integrations.accelerate import LighthouseAccelerator


def main() -> None:
    flags = framework_flags(__doc__)
    accelerator = LighthouseAccelerator(gradient_accumulation_steps=2, project_dir=flags.output_dir)
    model, loader = Transformer(), torch.utils.data.DataLoader(Text(flags.text), batch_size=16, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    with accelerator.job(loader, steps=flags.steps) as loop:
        for epoch in loop.epochs():
            for batch in loop.batches():
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients and loop.step % 20 == 0:
                    accelerator.print(f"epoch {epoch}, step {loop.step}: loss {loop.loss:.3f}", flush=True)

    accelerator.save_model(model, flags.output_dir)
    print(f"finished at step {loop.step}, digest {digest(model)}", flush=True)


if __name__ == "__main__":
    main()
