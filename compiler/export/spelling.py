"""Python's values as C source."""

from collections.abc import Iterable, Mapping


def literal(value: object) -> str:
    """Spell a number, a string, or a dict or a tuple as an initializer. Bytes are C already."""
    match value:
        case bytes():
            return value.decode()
        case str():
            escaped = (chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in value.encode())
            return f'"{"".join(escaped)}"'
        case bool():
            return str(value).lower()
        case int() | float():
            return repr(value)
        case Mapping():
            return f"{{{', '.join(f'.{name} = {literal(each)}' for name, each in value.items())}}}"
        case tuple():
            return f"{{{', '.join(map(literal, value))}}}"
    raise TypeError(f"C has no literal for {value!r}.")


def array(kind: str, elements: Iterable[object]) -> bytes:
    return f"(const {kind}[]){literal(tuple(elements))}".encode()
