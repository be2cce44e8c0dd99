"""The pattern "auto" for llama.cpp. Imports no torch.

Profiling needs the model in transformers, so it runs in a process of its own. Its result is remembered by the files'
names and dates, since a fingerprint of the weights would have to load them again at every start.
"""

import contextlib
import hashlib
import json
import subprocess
import sys

from indexcache.files import cache_folder, replaced_file, user_path
from indexcache.pattern import Pattern


def profiled(model: str) -> str:
    """The letters for a GGUF, a model's folder or its name on the Hub."""
    path = user_path(model)
    files = [file.resolve() for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.is_file()]
    key = repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files] or model)
    memo = cache_folder() / "llama-patterns-v1" / hashlib.sha256(key.encode()).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError):  # one that is absent or damaged is made again
        return str(Pattern(memo.read_text()))

    print(f"indexcache: profiling {model}, which is done only once", file=sys.stderr)
    command = [sys.executable, "-m", "indexcache", "pattern", "--pattern=auto", "--json", "--", model]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        raise ValueError(f"{model} could not be profiled")
    letters = json.loads(done.stdout)["pattern"]
    with contextlib.suppress(OSError), replaced_file(memo) as scratch:
        scratch.write_text(letters)
    return letters
