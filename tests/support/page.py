"""The chat page as a user works it, and a server of scripted models for it."""

import contextlib
import threading
from dataclasses import replace

from precast.runtime.bundle.images import ImageProcessing, Square
from precast.runtime.chat.images import ImageReader
from precast.runtime.chat.prompts import Prompter
from precast.runtime.chat.template import ChatTemplate
from precast.runtime.errors import BundleError
from precast.runtime.request import Sampling
from precast.server.registry import Entry, Registry, Running
from precast.server.served import ServedModel
from support import templates
from support.browser import CONTROL, ENTER, Browser, wait_until
from support.serving import ScriptedModel, serve_registry
from support.vocabularies import byte_level

IMAGE_SIDE = 8
_PROCESSING = ImageProcessing(
    **{"sizing": Square(IMAGE_SIDE), "resample": 2, "rescale": 1, "mean": (0, 0, 0), "deviation": (1, 1, 1)},
    **{"patch": 4, "merge": 1, "table": "grid", "table_side": 2},
    **{"marker": "<image>", "token": "<image>", "before": "", "after": ""},
)


class Page(Browser):
    def load(self, url):
        self.call("url", url="about:blank")
        self.call("url", url=url)
        self.await_start()

    def reload(self):
        self.call("refresh")
        self.await_start()

    def await_start(self):
        wait_until(lambda: self.evaluate("location.hash") and (self.text("#model") or self.text("#key-form p")))
        # The message box gets the focus once the chat has been read from the store, unless there is no keyboard.
        ready = "document.activeElement.id === 'prompt' || matchMedia('(pointer: coarse)').matches"
        wait_until(lambda: self.evaluate(ready) or self.text("#key-form p") or self.text("#error"))
        self.await_frame()

    def await_frame(self):
        self.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def expect(self, selector, text):
        """Wait until the last element that matches shows some text."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: text in self.text(selector), 30)
        shown = self.text(selector)
        assert text in shown, f"{selector} shows {shown!r}, on a page that reads {self.text('body')[:2000]!r}"

    def expect_all(self, selector, texts):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.texts(selector) == texts, 30)
        assert self.texts(selector) == texts, self.texts(selector)

    def insert(self, text):
        """Put text where the focus is, all at once, as pasting does."""
        self.devtools("Input.insertText", text=text)

    def overwrite(self, selector, text):
        self.click(selector)
        self.press("a", holding=CONTROL)
        self.insert(text)

    @contextlib.contextmanager
    def answering(self):
        """Wait at the end until another answer has ended, and is shown as Markdown."""
        last = "[...document.querySelectorAll('.assistant')].at(-1)"
        before = self.evaluate(last)
        yield
        ended = f"{last}?.ariaBusy === 'false' ? {last} : null"
        wait_until(lambda: self.evaluate(ended) not in (None, before))
        wait_until(lambda: not self.texts(".plain"))

    def ask(self, question):
        with self.answering():
            self.insert(question)
            self.press(ENTER)

    def new_chat(self):
        self.click("#new-chat")
        self.expect_all("article", [])

    def choose_for_chat(self, action):
        """Pick from the menu of the oldest chat."""
        self.click(".more")
        self.click(f".menu [data-action={action}]")


class _Loader:
    """Loads once `gate` is open."""

    def __init__(self, running):
        self.running, self.gate = running, threading.Event()
        self.gate.set()

    def check(self):
        if self.running is None:
            raise BundleError("Its weights are damaged.")

    def load(self):
        self.gate.wait(60)
        return self.running

    def unload(self):
        pass

    def fits_beside(self, others):
        return True

    def shares_memory_with(self, other):
        return False


@contextlib.contextmanager
def serve_models(**options):
    """Yield clients of a server whose models all say `model.script`. `seeing` loads once `gate` is open."""
    tokenizer = byte_level(special=["<image>"], plain=["<think>", "</think>"])
    scripted, template = ScriptedModel(tokenizer), ChatTemplate(templates.QWEN, {})
    text = ServedModel(
        name="org/scripted",
        tokenizer=tokenizer,
        prompter=Prompter(template, tokenizer),
        context=scripted.context,
        default_sampling=Sampling(temperature=0.6, top_k=20),
    )
    prompter = Prompter(template, tokenizer, images=ImageReader(_PROCESSING, tokenizer, scripted.context))
    seeing = replace(text, name="seeing", prompter=prompter, abilities=(*text.abilities, "vision"))
    loader = _Loader(Running(scripted, seeing))
    entries = [
        Entry(card=text.card._replace(name="vectors", abilities=("embedding",)), loader=_Loader(None)),
        Entry(card=text.card, running=Running(scripted, text)),
        Entry(card=seeing.card, loader=loader),
        Entry(card=text.card._replace(name="damaged"), loader=_Loader(None)),
    ]
    with serve_registry(Registry(entries), **options) as clients:
        clients.model, clients.gate = scripted, loader.gate
        try:
            yield clients
        finally:
            loader.gate.set()
