"""The PyTorch baseline of serving.py: OpenCV, the eager network in fp32, and the same response.

For each path on a line of its input, it prints a line with the milliseconds of each stage.
"""

import json
import sys
import time
from pathlib import Path

import torch
from baseline_steps import build_inputs, build_response, decode_clip

from mcn.model.system import get_cpu_count
from mcn.training.engine.initialization import WarmStart
from mcn.training.recipes.registry import build_settings, get_recipe_class


@torch.inference_mode()
def main(model: str, device: str) -> None:
    torch.set_num_threads(get_cpu_count())
    trained = WarmStart.read(model)
    spec = trained.spec
    recipe = get_recipe_class(spec.recipe)(spec.labels, build_settings(spec.recipe, trained.settings))
    network = recipe.build()
    network.load_state_dict(trained.weights, strict=False)  # the file has only what inference uses
    network.eval().to(device)
    for line in sys.stdin:
        start_time = time.perf_counter()
        frames, video = decode_clip(Path(line.strip()).read_bytes(), spec.geometry.model_dump())
        decode_end_time = time.perf_counter()
        inputs = build_inputs(frames[None], len(spec.labels)).values()
        outputs = network(*(torch.from_numpy(array).to(device) for array in inputs))
        likelihoods, maps = (output[0].cpu().numpy() for output in outputs[:2])
        inference_end_time = time.perf_counter()
        json.dumps(build_response(video, list(spec.labels), likelihoods, maps))
        stages = {
            "decode": decode_end_time - start_time,
            "network": inference_end_time - decode_end_time,
            "reply": time.perf_counter() - inference_end_time,
        }
        print(json.dumps({stage: seconds * 1000 for stage, seconds in stages.items()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
