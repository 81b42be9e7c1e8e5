"""Record which classes, arguments and activations each release of Keras has.

    python tools/record_readers.py READER...

A READER is the Python of an environment with one release, or a `node_modules` folder that holds
@tensorflow/tfjs. Name them all in one run, since it writes the whole of `readers.json`.
"""

import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

DATA = Path(__file__).parents[1] / "keras_file_editor/versions/readers.json"
GROUPS = "layers initializers regularizers constraints optimizers losses metrics".split()
OPERATIONS = "numpy core nn math image linalg".split()
TAKEN_FROM_KWARGS = re.compile(r"kwargs\.(?:pop|get)\(\s*\"(\w+)\"|\"(\w+)\" in kwargs")


def arguments(kind, method):
    """Those that the method names, takes out of `kwargs`, or passes on to a base class."""
    found = []
    for base in (base for base in kind.__mro__[:-1] if method in vars(base)):
        function = inspect.unwrap(vars(base)[method])
        parameters = list(inspect.signature(function).parameters.values())[1:]
        found += [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if method == "call" or not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
        if inspect.isfunction(function):
            found += map("".join, TAKEN_FROM_KWARGS.findall(inspect.getsource(function)))
    return found


def describe_keras():
    import keras

    version = ".".join(keras.__version__.split(".")[:2])
    if version.startswith("2"):
        from tensorflow import keras
    modules = {group: getattr(keras, group) for group in GROUPS}
    modules["optimizers.schedules"] = keras.optimizers.schedules
    for name in OPERATIONS if version.startswith("3") else ():
        if importlib.util.find_spec(f"keras.src.ops.{name}"):
            modules[f"ops.{name}"] = importlib.import_module(f"keras.src.ops.{name}")
    found = {}
    for group, module in modules.items():
        for name, kind in inspect.getmembers(module, inspect.isclass):
            if hasattr(kind, "get_config") and kind.__module__.startswith("keras."):
                called = [f"call.{each}" for each in arguments(kind, "call")]
                is_called = group == "layers" or group.startswith("ops")
                found[f"{group}.{name}"] = arguments(kind, "__init__") + called * is_called
    for name, _ in inspect.getmembers(keras.activations, inspect.isfunction):
        if name not in ("get", "serialize", "deserialize"):
            found[f"activations.{name}"] = []
    return version, found


def snake_case(name):
    return re.sub(r"(?<=[a-z])([A-Z])", r"_\1", name).lower()


def describe_javascript(node_modules):
    """Its type declarations say what each class takes."""
    home, found = node_modules / "@tensorflow/tfjs-layers/dist", {}
    files = [*home.glob("layers/**/*.d.ts"), *home.glob("engine/*.d.ts"), *home.glob("*.d.ts")]
    texts = {file: re.sub(r"/\*.*?\*/", "", file.read_text(), flags=re.S) for file in files}
    whole = "\n".join(texts.values())
    interfaces = re.findall(r"interface (\w+)(?: extends ([^{]+))? \{(.*?)\n\}", whole, re.S)
    fields = {name: (bases, re.findall(r"(\w+)\??:", body)) for name, bases, body in interfaces}

    def taken(interface):
        bases, own = fields.get(interface, ("", []))
        return own + [field for base in re.findall(r"\w+", bases) for field in taken(base)]

    for file, text in texts.items():
        group = "layers" if file.parent != home else file.name.removesuffix(".d.ts")
        for name, body in re.findall(r"export declare class (\w+)[^{]*\{(.*?)\n\}", text, re.S):
            if "className" in body and group in (*GROUPS, "activations"):
                given = re.search(r"constructor\(\w+\??: (\w+)", body)
                key = snake_case(name) if group == "activations" else name
                found[f"{group}.{key}"] = [*map(snake_case, taken(given[1]) if given else ())]
    return "js", found


def spans(having, releases):
    """Such as `2.10-2.15 3.2-3.16`."""
    runs = []
    for place, release in enumerate(releases):
        if release in having and place and releases[place - 1] in having:
            runs[-1][1] = release
        elif release in having:
            runs.append([release, release])
    return " ".join("-".join(dict.fromkeys(run)) for run in runs)


def main(readers):
    described = {}
    for reader in map(Path, readers):
        if reader.is_dir():
            release, found = describe_javascript(reader)
        else:
            printed = subprocess.run([reader, __file__], capture_output=True, check=True).stdout
            release, found = json.loads(printed.splitlines()[-1])
        described[release] = found
    releases = sorted(described, key=lambda name: [*map(int, re.findall(r"\d+", name))])
    lines = [f'"releases": {json.dumps(releases)}']
    for name in sorted({name for found in described.values() for name in found}):
        held = {release: found[name] for release, found in described.items() if name in found}
        by_span = {spans(held, releases): [""]}  # The empty name stands for the class itself.
        for argument in sorted({each for listed in held.values() for each in listed}):
            having = [release for release in held if argument in held[release]]
            by_span.setdefault(spans(having, releases), []).append(argument)
        lines.append(f'"{name}": {json.dumps({k: ",".join(v) for k, v in by_span.items()})}')
    DATA.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1:])
    else:
        print(json.dumps(describe_keras()))
