"""Writes golden/vllm-flags.txt: every flag of `vllm serve`, read from a wheel's source without running it.

pip download --no-deps --only-binary :all: vllm==0.36.0
python tests/reference/make_vllm_flags.py vllm-0.36.0-*.whl
"""

import ast
import re
import sys
import zipfile
from pathlib import Path

GOLDEN = Path(__file__).parent / "golden/vllm-flags.txt"
ENGINE = "vllm/engine/arg_utils.py"
FRONTEND = "vllm/entrypoints/common/cli_args.py"
# The front end replaces how these lists are read.
SINGLE_VALUES = ("allowed_origins", "allowed_methods", "allowed_headers", "middleware")


def fields(definition):
    return {each.target.id: each.annotation for each in definition.body if isinstance(each, ast.AnnAssign)}


def union(annotation):
    if isinstance(annotation, ast.BinOp):
        return union(annotation.left) | union(annotation.right)
    return {ast.unparse(annotation).split("[")[0].strip("'")}


def kind_of_field(name, annotation):
    """As vLLM's _compute_kwargs decides."""
    types = union(annotation)
    if any(re.fullmatch(r"dict|\w+Config|HfOverrides|MultiModalDummyOptions", each) for each in types):
        return "json"
    if "bool" in types and "str" not in types:
        return "switch"
    return "list" if types & {"list", "set", "tuple"} and name not in SINGLE_VALUES else "value"


def explicit_flags(tree, classes):
    assigned = {
        node.targets[0].id: node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call) or getattr(call.func, "attr", "") != "add_argument":
            continue
        spellings = [each.value for each in call.args if isinstance(each, ast.Constant)]
        keywords = {each.arg: each.value for each in call.keywords}
        if not spellings or not spellings[0].startswith("-"):
            continue
        if None not in keywords:
            yield "switch" if "action" in keywords else "value", spellings
            continue
        source = keywords[None]  # **model_kwargs["dtype"], or a variable that holds such an entry
        source = assigned[source.id] if isinstance(source, ast.Name) else source
        source = source.values[0] if isinstance(source, ast.Dict) else source  # {**entry, "default": ...}
        origin = assigned[source.value.id] if isinstance(source.value, ast.Name) else source.value
        owner, field = origin.args[0].id, source.slice.value  # get_kwargs(ModelConfig)
        yield kind_of_field(field, fields(classes[owner])[field]), spellings


def main(path):
    wheel = zipfile.ZipFile(path)
    names = [ENGINE, FRONTEND, *filter(re.compile(r"vllm/config/\w+\.py").fullmatch, wheel.namelist())]
    trees = {name: ast.parse(wheel.read(name)) for name in names}
    classes = {each.name: each for tree in trees.values() for each in tree.body if type(each) is ast.ClassDef}
    flags = [*explicit_flags(trees[ENGINE], classes), *explicit_flags(trees[FRONTEND], classes)]
    for name, annotation in (fields(classes["BaseFrontendArgs"]) | fields(classes["FrontendArgs"])).items():
        flags.append((kind_of_field(name, annotation), [f"--{name.replace('_', '-')}"]))
    lines = sorted(f"{' '.join(spellings)} {kind}\n" for kind, spellings in flags)
    GOLDEN.write_text(f"# vLLM {Path(path).name.split('-')[1]}\n" + "".join(lines))


if __name__ == "__main__":
    main(sys.argv[1])
