"""Writes programs.zip and schemas.json. See ../README.md for the versions to run it with."""

import io
import json
import zipfile
from pathlib import Path

import programs
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import attnkit
import attnkit.compat.vllm
import attnkit.distributed
import attnkit.torch_ops

HERE = Path(__file__).parent


def export(program):
    class Program(torch.nn.Module):
        def forward(self, *arrays):
            return program(attnkit, *arrays)

    arrays = programs.inputs(program, programs.SAVED_SIZES)
    others = programs.inputs(program, programs.OTHER_SIZES)
    dynamic = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis in range(x.ndim) if x.size(axis) != y.size(axis)}
        for x, y in zip(arrays, others, strict=True)
    )
    shapes = None if program in programs.STATIC else (dynamic,)
    strict = program is programs.symbolic_mask
    return torch.export.export(Program(), tuple(arrays), dynamic_shapes=shapes, strict=strict)


def saved(exported):
    # Stack traces hold the paths of the machine, and the inputs would be most of the file.
    for module in exported.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
    exported.example_inputs = None
    file = io.BytesIO()
    torch.export.save(exported, file)
    return file.getvalue()


def kept_by_the_seed():
    """With equal scores and the identity as values, the output shows the kept weights."""
    batch, rows, keys = programs.SAVED_SIZES.values()
    q, k = torch.zeros(batch, rows, programs.HEADS, 1), torch.zeros(batch, keys, 1, 1)
    v = torch.eye(keys)[:, None].expand(batch, keys, 1, keys)
    return bytes((attnkit.attention(q, k, v, **programs.SEEDED) != 0).transpose(1, 2).flatten())


def main():
    # Exporting sends nothing, so the other rank need not exist.
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    files = {"kept.bool": kept_by_the_seed()}
    for program in (*programs.TRAINED, *programs.WRITING, *programs.UNTRAINED):
        files[f"{program.__name__}.pt2"] = saved(export(program))
    for program in programs.DECOMPOSED:
        files[f"{program.__name__}_decomposed.pt2"] = saved(export(program).run_decompositions())
    files["distributed.pt2"] = saved(export(programs.distributed))
    with zipfile.ZipFile(HERE / "programs.zip", "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)

    schemas = sorted(str(x) for x in torch._C._jit_get_all_schemas() if "attnkit::" in x.name)
    (HERE / "schemas.json").write_text(json.dumps(schemas, indent=1) + "\n")


if __name__ == "__main__":
    main()
