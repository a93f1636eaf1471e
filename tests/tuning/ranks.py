"""Run by each process under a launcher: several runs, to pay for the imports once."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import lmkin
from lmkin.errors import UsageError

dist.init_process_group("gloo")
for run in json.loads(sys.argv[1]):
    run["seed"] = int(os.environ["RANK"]) if run.get("seed") == "rank" else 0
    try:
        result = lmkin.tune(**run)
        outcome = {"losses": result.losses, "held_out_loss": result.held_out_loss}
    except UsageError as error:
        outcome = {"error": str(error)}
    Path(f"{run['out']}.rank{os.environ['RANK']}").write_text(json.dumps(outcome))
dist.destroy_process_group()
