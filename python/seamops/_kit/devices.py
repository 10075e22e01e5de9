"""Choosing and naming the device that the kit runs on."""

import torch

import seamops


def choose(name: str | None) -> torch.device:
    """By default a GPU, if there is one. It becomes the current device."""
    gpus = (seamops.info()["gpu"] or {}).get("devices", []) if torch.cuda.is_available() else []
    name = (name or ("cuda" if gpus else "cpu")).lower().replace("gpu", "cuda")
    if name == "cpu":
        return torch.device(name)
    if name not in ["cuda"] * bool(gpus) + [f"cuda:{index}" for index in range(len(gpus))]:
        raise ValueError(f"cannot run on {name}: `seamops info` lists the devices")
    torch.cuda.set_device(index := torch.device(name).index or 0)
    return torch.device("cuda", index)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = seamops.info()["cpu"]
    return f"CPU, {cpu['isa']}, {cpu['threads']} threads"
