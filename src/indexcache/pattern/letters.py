"""Checking and making strings of F and S."""

MAX_LAYERS = 1 << 16

_NO_SOURCE = "but the first layer has no earlier F to share with"


def is_auto(pattern: object) -> bool:
    return isinstance(pattern, str) and pattern.strip().lower() == "auto"


def cleaned(text: str) -> str:
    """The letters in upper case and without white space, if they are a pattern."""
    if is_auto(text):
        raise ValueError('the pattern "auto" needs the model in transformers, as in `patch`; give letters or a search')
    letters = "".join(text.split())
    if not letters:
        raise ValueError("pattern is empty; give one F or S for each layer")
    for position, letter in enumerate(letters):
        if letter not in "FSfs":
            raise ValueError(f"pattern has {letter!r} at position {position} (from 0); use only F and S")
    if letters[0] in "Ss":
        raise ValueError(f"pattern has S at position 0, {_NO_SOURCE}")
    return letters.upper()


def uniform(layers: int, freq: int, offset: int) -> str:
    check_count("layers", layers, minimum=1, maximum=MAX_LAYERS)
    check_count("freq", freq, minimum=1)
    check_count("offset", offset, minimum=0)
    if offset == 0 and freq > 1:
        raise ValueError(f"offset 0 puts S at position 0, {_NO_SOURCE}")
    return "".join("S" if max(layer - offset + 1, 0) % freq else "F" for layer in range(layers))


def check_length(letters: str, layers: int) -> None:
    if len(letters) != layers:
        fault = f"{len(letters)} is missing" if len(letters) < layers else f"{layers} is past the end"
        raise ValueError(
            f"pattern has length {len(letters)}, but the model has {layers} indexer layers: position {fault}"
        )


def check_count(name: str, value: object, *, minimum: int, maximum: int | None = None) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum or (maximum and value > maximum):
        limits = f"from {minimum} to {maximum}" if maximum else f"of at least {minimum}"
        raise ValueError(f"{name} must be an integer {limits}, not {value!r}")
    return value
