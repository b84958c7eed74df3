"""The library's messages, reworded for a command: its keyword arguments become flags."""

import re

INSPECT_FLAGS = {"pattern": "--pattern", "exclude": "--exclude", "format": "--raw"}
"""The flag for each keyword argument that the command can set."""
BENCH_FLAGS = INSPECT_FLAGS | {
    "dtype": "--cast",
    **{
        name: f"--{name}"
        for name in "member ragged window stride device transport direct mmap".split()
    },
}

_STORE_OPTIONS = (
    "region", "endpoint", "allow_http", "skip_signature", "account_name", "access_key_id",
)  # fmt: skip
_PYTHON_ONLY = (
    "member", "members", "field", "view", "rows", "shuffle", "host_memory", "max_header",
    "client_options", "retry_config", "connect_timeout", "read_timeout", "timeout",
)  # fmt: skip

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# What follows the sign tells an argument from a part of a path, such as "run member=3".
_ARGUMENT = re.compile(
    rf"(?<!\S)(\w+)=(?:({_QUOTED}|\[(?:(?:{_QUOTED})(?:, )?)+\]|True\b)|(?=[ ,;)]|$))"
)
_PHRASES = {
    r"format=(?:npystream|ns)\.Raw\(\.{3}\)|(?<=given to )Raw": "--raw",
    r"(?<=describe them with --raw)": ", as in --raw uint16",
    r", and pair another with it by replace\(.*?\)(?: and a function of the path)?(?=;|$)": "",
    r" or members=": "",
    r'ragged="pad" or "keep"': 'ragged="pad" or ragged="keep"',
    r"(?<=leave )(pattern|format|transport)(?= out)": r"\1=",
    r"^(pattern|exclude|device)(?= must )": r"\1=",
    r"(?<=choose a )dtype(?= that holds)": "dtype= type",
    r"(?<=keep a complex )dtype": "dtype= type",
}


def with_flags(message: str, flags: dict[str, str]) -> str:
    """Name a command's ``flags`` in a message, and say which options it has no flag for."""

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups("")
        if name in _STORE_OPTIONS:
            return f"--store-option {name}={'true' if value == 'True' else value}"
        if name not in flags:
            return match[0]
        values = [re.sub(r'^"(\w+)"$', r"\1", each) for each in re.findall(_QUOTED, value)]
        return " ".join(f"{flags[name]} {each}" for each in values) or flags[name]

    for phrase, replacement in _PHRASES.items():
        message = re.sub(phrase, replacement, message)
    if "member" not in flags:
        message = message.replace(", with member= if each holds several arrays", "")
    message = _ARGUMENT.sub(as_flag, message)
    if left := [name for name in _PYTHON_ONLY if re.search(rf"[ (]{name}=(?!\d)", message)]:
        message += f" ({', '.join(f'{name}=' for name in left)}: only in Python, with no flag)"
    return message
