"""The manual's samples run, and its links lead somewhere."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import seamops
import tiny_models
from seamops import kit
from seamops._kit import cli
from seamops._library import BINDING
from support import ROOT, run_python

PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
SAMPLES = [
    (language, f"{page.name} {index}", code)
    for page, text in sorted(PAGES.items())
    for index, (_, language, code) in enumerate(re.findall(r"( *)```(\w*)\n(.*?)\1```", text, re.S))
]
COMMANDS = [
    shlex.split(line, comments=True)
    for language, _, code in SAMPLES
    if language == "sh"
    for line in code.splitlines()
]


def for_each_sample(wanted):
    chosen = [pytest.param(code, id=name) for language, name, code in SAMPLES if language == wanted]
    assert chosen
    return pytest.mark.parametrize("code", chosen)


def sample(page, language):
    return next(code for kind, name, code in SAMPLES if kind == language and name.startswith(page))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_sample_is_of_a_kind_that_is_tested():
    # Text is signatures and messages.
    assert {language for language, *_ in SAMPLES} == {"python", "cpp", "sh", "yaml", "json", "text"}


@for_each_sample("python")
def test_python(code, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.AutoModelForCausalLM.from_pretrained",
        lambda _: tiny_models.build("llama", "cpu"),
    )
    if "fbgemm" in code:  # which cannot be undone
        run_python("-c", f"import seamops\n{code}")
    elif code.startswith("# "):  # a plugin
        (tmp_path / "plugin.py").write_text(code)
        assert kit.check(device="cpu", plugin="plugin.py").passed
    else:
        exec(code, {"seamops": seamops, "model": tiny_models.build("qwen3", "cpu")})


@for_each_sample("cpp")
def test_cpp_builds_against_the_package(code):
    if seamops.info()["gpu"] is None or not shutil.which("pkg-config"):
        pytest.skip("needs pkg-config, and a build with a GPU back end")
    build = "c++ -std=c++17 -Wall -Werror -shared -fPIC -Wl,--no-undefined -x c++ - -x none"
    subprocess.run(
        f"{build} $(pkg-config --cflags --libs seamops-compat)",
        input=code.encode(),
        env=os.environ | {"PKG_CONFIG_PATH": str(BINDING.parent / "pkgconfig")},
        shell=True,
        check=True,
    )


@for_each_sample("yaml")
def test_spec(code, tmp_path):
    (tmp_path / "spec.yaml").write_text(code)
    assert kit.check(*kit.cases("spec.yaml")[:5], device="cpu").passed


@for_each_sample("json")
def test_trace(code, tmp_path):
    (tmp_path / "calls.jsonl").write_text(json.dumps(json.loads(code)) + "\n")
    assert kit.check("calls.jsonl", device="cpu").passed


@pytest.mark.slow
@pytest.mark.parametrize("words", [c[1:] for c in COMMANDS if c[0] == "seamops"], ids=" ".join)
def test_command(words, device, tmp_path):
    """On fewer cases, and with this machine as the other node."""
    (tmp_path / "spec.yaml").write_text(sample("kit.md", "yaml"))
    exec(sample("tracing.md", "python"), {})  # writes calls.jsonl
    words = [re.sub(r"^ssh://.*", "cpu", word) for word in words]
    if words[0] in ("check", "bench"):
        words += ["--device", device.type]
        if not {"spec.yaml", "calls.jsonl", "--only"} & set(words):
            workload = "dense, decode" if "layers" in words else "route"
            words += ["--only", workload if words[0] == "bench" else "moe_route"]
    assert cli.main(words) == 0


@pytest.mark.slow
@pytest.mark.parametrize("words", [c for c in COMMANDS if "SEAMOPS_TRACE=" in c[0]], ids=" ".join)
def test_tracing_command(words, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "serve.py").symlink_to(ROOT / "examples/paged_decoding.py")
    subprocess.run(["env", *(sys.executable if w == "python" else w for w in words)], check=True)
    assert kit.cases(*tmp_path.glob("calls*.jsonl"))


def test_commands_name_only_known_programs_and_targets():
    programs = {next(word for word in words if "=" not in word) for words in COMMANDS}
    assert programs == {"seamops", "python", "make", "cmake", "pip"}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", "\n".join(PAGES.values()), re.M)) <= set(targets)


@pytest.fixture
def in_a_fresh_tree(tmp_path):
    """Runs a shell command in a copy of the sources, with no build setting in its environment."""
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    if not shutil.which("cmake", path=path):
        pytest.skip("needs CMake")
    tree = tmp_path / "seamops"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build", "dist", "peers"))
    settings = "CMAKE_", "CUDAARCHS", "CUDAFLAGS"
    environment = {name: os.environ[name] for name in os.environ if not name.startswith(settings)}

    def run(command):
        subprocess.run(command, shell=True, check=True, cwd=tree, env=environment | {"PATH": path})

    return run


def cmake_commands():
    (words,) = (words for words in COMMANDS if words[0] == "cmake")
    return " ".join(words)


def test_the_c_library_configures(in_a_fresh_tree):
    in_a_fresh_tree(cmake_commands().split("&&")[0])


@pytest.mark.slow
def test_the_c_library_builds_and_installs(in_a_fresh_tree):
    in_a_fresh_tree(cmake_commands())
    flags = "$(PKG_CONFIG_PATH=PREFIX/lib/pkgconfig pkg-config --cflags --libs seamops) -lm"
    in_a_fresh_tree(f"cc examples/prologue.c {flags} -Wl,-rpath,$PWD/PREFIX/lib && ./a.out")


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
