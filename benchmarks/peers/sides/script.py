"""A DGL user's script: python -m benchmarks.peers.sides.script REQUEST_JSON prints a test score."""

import json
import sys

import torch

from benchmarks.peers.sides import on_dgl
from benchmarks.peers.sides.peer import train_and_test
from benchmarks.peers.sides.request import Request
from benchmarks.peers.sides.runs import COMMANDS

request = Request(**json.loads(sys.argv[1]))
torch.set_num_threads(request.threads)
on_dgl.set_threads(request.threads)
torch.manual_seed(0)
print(train_and_test(COMMANDS[request.row.method](on_dgl, request))[1])
