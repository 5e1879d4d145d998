"""A tokenizer as transformers loads it: `tokenizer.json`, with the tokens and templates of the files beside it."""

import json
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

from precast.compiler.checkpoints.repository import TEMPLATES, Repository, optional_json, read_text, refusal
from precast.models.config import is_whole

FILE, CONFIG = "tokenizer.json", "tokenizer_config.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_UNFOLLOWED = ("split_special_tokens", "fix_mistral_regex", "fast_tokenizer_files")
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
"""These take tokenizer.json as it is. The others build its steps again, from their own settings."""

Token = dict[str, Any]
"""An entry of `added_tokens`, in which a flag may be missing."""


class SavedTokenizer:
    def __init__(self, repository: Repository, base_json: str | None = None) -> None:
        """`base_json` serves beside an adapter that has no tokenizer.json of its own."""
        self._repository, self._config = repository, optional_json(repository, CONFIG)
        self.notes: list[str] = []
        self.json = base_json if base_json and FILE not in repository.files else read_text(repository.fetch(FILE))
        self._compiled = self._compile()
        legacy = optional_json(repository, "special_tokens_map.json")
        # The older file wins, unless the newer one lists the added tokens.
        self._settings = legacy | self._config if "added_tokens_decoder" in self._config else self._config | legacy
        self.special_tokens = {name: token["content"] for name, token in _named(self._settings).items()}
        self._add(self._tokens_beside())
        ends = (_named(settings).get("eos_token") for settings in (self._settings, self._config))
        self.end_tokens = [self._compiled.token_to_id(end["content"]) for end in ends if end]
        self.chat_template = self._chat_template()
        if names := list(self._unfollowed()):
            self.notes.append(
                f"{FILE} decides how text is split. These of {CONFIG} are not followed: {', '.join(names)}."
            )

    def _compile(self) -> Any:
        try:
            editable = Tokenizer.from_str(self.json)
            editable.padding = editable.truncation = None
            return editable.compile()
        except Exception as error:  # The library raises nothing narrower.
            problem = f"has a {FILE} that cannot be read ({error}). Download or copy it again."
            raise refusal(self._repository, problem) from None

    def _tokens_beside(self) -> list[Token]:
        """Return the tokens that the other files add or change, in the order in which transformers numbers them."""
        extra = [self._settings[name] for name in _LISTS if isinstance(self._settings.get(name), list)]
        special = [*_named(self._settings).values(), *filter(None, (_token(each) for part in extra for each in part))]
        known = {token.content for token in self._compiled.added_tokens.values()}
        if "added_tokens_decoder" in self._config:
            listed = self._config["added_tokens_decoder"] or {}
            if not isinstance(listed, dict) or not all(id.isdecimal() and _token(each) for id, each in listed.items()):
                raise refusal(self._repository, f"has an added_tokens_decoder in {CONFIG} that is not tokens by id.")
            numbered = [(_token(each) or {}) | {"id": int(id)} for id, each in listed.items()]
        else:
            ids, names = optional_json(self._repository, "added_tokens.json"), {each["content"] for each in special}
            if not all(map(is_whole, ids.values())):
                raise refusal(self._repository, "has an added_tokens.json that is not ids by token.")
            new = (text for text in ids if text and text not in known)
            numbered = [{"id": int(ids[text]), "content": text, "special": text in names} for text in new]
        known |= {token["content"] for token in numbered}
        unnumbered = {token["content"]: token | {"special": True} for token in special if token["content"] not in known}
        return sorted(numbered, key=lambda token: token["id"]) + list(unnumbered.values())

    def _add(self, tokens: list[Token]) -> None:
        """Edit tokenizer.json, which stays as it is where it has all of them already."""
        if not tokens:
            return
        document, changed, moved = json.loads(self.json), False, []
        entries = {entry["content"]: entry for entry in document.get("added_tokens") or ()}
        size = max(self._compiled.get_vocab_size(), max(self._compiled.added_tokens, default=-1) + 1)
        for token in tokens:
            text, entry = token["content"], entries.get(token["content"], {})
            if (id := entry.get("id", self._compiled.token_to_id(text))) is None:
                id, size = size, size + 1
            special = bool(token.get("special") or entry.get("special"))
            flags = {
                flag: bool(token.get(flag, entry.get(flag, flag == "normalized" and not special))) for flag in _FLAGS
            }
            entries[text] = {"id": id, "content": text, **flags, "special": special}
            changed |= entries[text] != entry
            moved += [f"{text!r:.40} has {id}, not {token['id']}"] if token.get("id", id) != id else []
        if moved:
            self.notes.append(f"The tokenizer's files disagree on {len(moved)} ids. As in transformers, {moved[0]}.")
        if changed:
            document["added_tokens"] = sorted(entries.values(), key=lambda entry: entry["id"])
            self.json = json.dumps(document, ensure_ascii=False)
            self._compiled = self._compile()

    def _unfollowed(self) -> Iterator[str]:
        """Name the settings that contradict tokenizer.json, and that some release of transformers follows."""
        config, compiled = self._config, self._compiled
        yield from (name for name in _UNFOLLOWED if config.get(name))
        marked, plain = (compiled.encode("a", add_special_tokens=marks).ids for marks in (True, False))
        done = {"add_bos_token": marked[:1] != plain[:1], "add_eos_token": marked[-1:] != plain[-1:]}
        if plain and config.get("tokenizer_class") not in _PLAIN_CLASSES:
            done["add_prefix_space"] = compiled.id_to_token(plain[0]).startswith(("Ġ", "▁"))
        for name, does in done.items():
            if config.get(name) is not None and bool(config[name]) != does:
                yield f"{name} ({json.dumps(not does)})"
        # The first SentencePiece conversions put a space after every special token.
        if config.get("legacy") == 0 and '"Prepend"' in json.dumps(json.loads(self.json).get("normalizer")):
            yield "legacy (false)"

    def _chat_template(self) -> str | None:
        repository = self._repository
        files = {"default": "chat_template.jinja"} if "chat_template.jinja" in repository.files else {}
        for file in sorted(repository.files):
            if file.startswith(f"{TEMPLATES}/") and file.endswith(".jinja"):
                files[file.removeprefix(f"{TEMPLATES}/").removesuffix(".jinja")] = file
        templates = {} if "default" in files else self._templates_in_json()
        templates |= {name: read_text(repository.fetch(file)) for name, file in files.items()}
        return join_templates(templates, self.notes)

    def _templates_in_json(self) -> dict[str, str]:
        saved = self._config.get("chat_template")
        saved = saved or optional_json(self._repository, "chat_template.json").get("chat_template") or {}
        if isinstance(saved, list) and all(isinstance(entry, dict) for entry in saved):
            saved = {str(entry.get("name")): entry.get("template") for entry in saved}
        templates = saved if isinstance(saved, dict) else {"default": saved}
        if not all(isinstance(template, str) for template in templates.values()):
            raise refusal(self._repository, f"has a chat_template that is not text. Correct it in {CONFIG}.")
        return templates


def join_templates(templates: dict[str, str], notes: list[str]) -> str | None:
    """Make one of the default and the one for tools, and add a note that names any others."""
    default, for_tools = templates.pop("default", None), templates.pop("tool_use", None)
    if templates:
        names = ", ".join(templates)
        notes.append(f"These chat templates are left out: {names}. To serve with one, give --chat-template.")
    if not (default and for_tools) or default == for_tools:
        return default or for_tools
    # Jinja drops a template's last newline, and the one after a tag. The plus keeps any spaces before a tag.
    first, second = (template.removesuffix("\n") for template in (for_tools, default))
    return f"{{% if tools %}}\n{first}{{%+ else %}}\n{second}{{%+ endif %}}"


def _token(saved: Any) -> Token | None:
    """A token is saved as its text, or as an object with the text in `content`."""
    token = saved if isinstance(saved, dict) else {"content": saved}
    text = token.get("content")
    return {name: token[name] for name in ("content", *_FLAGS) if name in token} if text and type(text) is str else None


def _named(settings: dict[str, Any]) -> dict[str, Token]:
    """Return the special tokens that a chat template knows by name, the seven usual ones first."""
    usual = (f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
    saved = dict.fromkeys(usual) | {name: value for name, value in settings.items() if name.endswith("_token")}
    for holder in ("extra_special_tokens", "model_specific_special_tokens"):
        saved |= settings[holder] if isinstance(settings.get(holder), dict) else {}
    return {name: token for name, value in saved.items() if (token := _token(value))}
