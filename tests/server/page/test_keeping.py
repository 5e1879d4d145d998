"""What the page keeps: chats, versions, drafts, settings and the key."""

import json
import random
from pathlib import Path

from support.browser import ENTER, ESCAPE, TAB, wait_until
from support.page import serve_models

EXPORT = Path(__file__).parents[2] / "fixtures" / "page" / "chats-1.json"
SAID = "#log .text"


def export(page, folder, press):
    folder.mkdir()
    page.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(folder))
    press()
    return wait_until(lambda: next((file for file in folder.glob("*.json") if file.stat().st_size), None))


def test_chat_and_draft_outlast_a_reload_and_a_new_chat(page, server, model):
    page.ask("first")
    page.press("a draft")
    page.reload()
    page.expect_all(SAID, ["first", "Hi."])
    assert page.value("#prompt") == "a draft"
    page.new_chat()
    page.ask("second")
    assert "first" not in model.prompt
    page.load(server.url)
    page.press("unsent")
    page.expect_all("#chats a", ["unsent", "second", "first"])
    page.click("#chats a")
    page.expect_all(SAID, ["first", "Hi."])
    assert page.value("#prompt") == "a draft"


def test_reload_in_the_middle_of_an_answer_keeps_what_came(page, model):
    model.then = "wait"
    page.press("a" + ENTER)
    page.expect(".text", "Hi.")
    page.reload()
    page.expect_all(SAID, ["a", "Hi."])
    page.expect(".figures", "Unfinished")


def test_chat_is_renamed_exported_deleted_and_imported(page, model, tmp_path):
    # A clock that stands still leaves only the tree to put the messages in order.
    page.evaluate("void (Date.now = () => 1e12)")
    for question in "abc":
        page.ask(question)
    page.choose_for_chat("rename")
    page.press("Crème" + ENTER)
    page.reload()
    page.expect_all("#chats a", ["Crème"])
    file = export(page, tmp_path / "saved", lambda: page.choose_for_chat("export"))
    document, said = json.loads(file.read_text()), ["a", "Hi.", "b", "Hi.", "c", "Hi."]
    assert (file.name, document["version"]) == ("Crème.json", 1)
    assert [message["content"] for message in document["chats"][0]["messages"]] == said

    page.choose_for_chat("delete")
    page.click("#news button:not(.quiet)")
    page.reload()
    page.expect_all("#chats a", ["Crème"])
    page.choose_for_chat("delete")
    page.expect("#news", "Deleted")
    page.reload()
    assert page.texts("#chats a") == []
    page.act("#import-file", "value", text=str(file))
    page.click("#chats a")
    page.expect_all(SAID, said)


def test_export_of_version_1_opens_and_any_other_file_is_refused_by_name(page, model, tmp_path):
    text, file = EXPORT.read_text(), tmp_path / "my chats.json"
    for contents, said in (
        (text[:-20], "my chats.json is not an export of this page."),
        (text.replace('"version": 1', '"version": 2'), "comes from a later precast"),
        (text.replace("data:image/png;base64,", "https://a.example/"), "is damaged. Nothing was imported."),
    ):
        file.write_text(contents)
        page.act("#import-file", "value", text=str(file))
        page.expect("#error", said)
    assert page.texts("#chats a") == []
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    for said in ("Imported 1 chat.", "is here already"):
        page.act("#import-file", "value", text=str(file))
        page.expect("#news", said)
    page.click("#chats a")
    page.expect_all(SAID, ["What colour?", "Red."])
    assert (page.value("#prompt"), page.text(".versions span")) == ("And now", "2/2")
    with page.answering():
        page.click("[data-action=repeat]")
    assert (model.requests[-1].seed, len(model.requests[-1].tiles)) == (7, 1)


def test_editing_and_regenerating_keep_the_earlier_versions(page, model):
    page.ask("tpyo")
    page.ask("next")
    page.click("article:first-child [data-action=edit]")
    page.overwrite(".editor textarea", "typo")
    model.script = "Second."
    with page.answering():
        page.press(ENTER)
    assert ("typo" in model.prompt, "tpyo" in model.prompt, "next" in model.prompt) == (True, False, False)
    model.script = "Third."
    with page.answering():
        page.click("[data-action=regenerate]")
    assert model.requests[-1].prompt == model.requests[-2].prompt
    assert model.requests[-1].seed != model.requests[-2].seed
    page.reload()
    page.expect_all(SAID, ["typo", "Third."])
    page.click(".assistant [data-action=earlier]")
    page.expect_all(SAID, ["typo", "Second."])
    page.click(".user [data-action=earlier]")
    page.expect_all(SAID, ["tpyo", "Hi.", "next", "Hi."])


def test_one_click_repeats_an_answer_whatever_the_settings_are_by_then(page, tiny):
    page.load(tiny.url)
    page.click("#open-settings")
    page.overwrite("[name=max_tokens]", "24")
    page.press(ENTER)
    page.click("#prompt")
    page.ask("Hello")
    seed = int(page.text("[data-action=repeat]").removeprefix("Seed "))
    page.click("#open-settings")
    page.press(f"Be brief.{TAB}0.1{ENTER}")
    with page.answering():
        page.click("[data-action=repeat]")
    page.expect(".figures", "Identical to version 1")
    with page.answering():
        page.click("[data-action=regenerate]")
    stored = page.evaluate(
        "import('./store.js').then((store) => store.readChat(location.hash.slice(1)))"
        ".then((all) => all.filter((each) => each.recipe).sort((a, b) => a.created - b.created))"
    )
    reply = tiny.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}], seed=seed, max_tokens=24)
    expected = reply["choices"][0]["message"]["content"]
    assert [answer["content"] == expected for answer in stored] == [True, True, False]


def test_full_store_says_so_and_loses_nothing(page, tmp_path):
    # Chromium notes a site's room when its store opens, so this one has never been visited.
    with serve_models() as server:
        page.devtools("Storage.overrideQuotaForOrigin", origin=server.url, quotaSize=200_000)
        page.load(server.url)
        page.ask("kept")
        draft = random.Random(0).randbytes(200_000).hex(" ", 20)
        page.insert(draft)
        page.expect("#storage", "The browser's store is full.")
        page.new_chat()
        file = export(page, tmp_path / "saved", lambda: page.click("#storage button:first-of-type"))
        (chat,) = json.loads(file.read_text())["chats"]
        assert (chat["draft"]["content"], len(chat["messages"])) == (draft, 2)
        page.devtools("Storage.overrideQuotaForOrigin", origin=server.url)
        page.click("#storage button")
        page.expect_all("#storage p", [])
        page.reload()
        page.click("#chats a")
        page.expect_all(SAID, ["kept", "Hi."])
        assert page.value("#prompt") == draft


def test_settings_that_the_release_stored_are_used_and_its_bad_value_is_named(page, model):
    stored = {"system": "Be brief.", "temperature": "0.25", "top_p": "5", "top_k": "", "seed": "3", "max_tokens": ""}
    for name, value in stored.items():
        page.evaluate("localStorage.setItem(...arguments)", f"precast.{name}", value)
    page.reload()
    page.press("a" + ENTER)
    page.expect("#error", "top_p must be a number from 0.0 to 1.0")
    page.click("#error button:not(.quiet)")
    page.overwrite("[name=top_p]", "0.5")
    page.press(ENTER)
    with page.answering():
        page.click("#send")
    request = model.requests[-1]
    assert (request.sampling.temperature, request.sampling.top_p, request.sampling.top_k) == (0.25, 0.5, 20)
    assert (request.seed, "system\nBe brief." in model.prompt) == (3, True)


def test_escape_cancels_settings_and_a_bad_value_cannot_be_saved(page, model):
    page.click("#open-settings")
    page.press("Be brief.")
    page.overwrite("#settings [name=key]", "sesame")
    page.press(ENTER)
    page.click("#open-settings")
    page.click("#reset-settings")
    assert page.value("[name=system]") == ""
    page.overwrite("[name=top_p]", "5")
    page.press(ENTER)
    assert page.texts("dialog[open] h2") == ["Settings"]
    page.press(ESCAPE)
    page.reload()
    page.ask("a")
    assert (model.requests[-1].sampling.top_p, "system\nBe brief." in model.prompt) == (1, True)
    page.click("#open-settings")
    assert page.value("#settings [name=key]") == "sesame"


def test_two_tabs_agree_and_overwrite_nothing(page, server, model):
    page.ask("shared")
    address = page.evaluate("location.href")
    page.click("#open-settings")
    page.overwrite("[name=top_k]", "7")
    with page.other_tab() as switch:
        page.emulate(1000, 700, "light")
        page.load(address)
        page.click("#open-settings")
        page.press(f"Be brief.{TAB}0.25{ENTER}")
        page.click("#prompt")
        page.ask("from the second")
        page.new_chat()
        page.ask("apart")
        switch()
        assert page.value("[name=system]") == "Be brief."
        page.click("#save-settings")
        page.click("#prompt")
        page.ask("from the first")
        switch()
        page.ask("again")
    for request in model.requests[-2:]:
        assert (request.sampling.temperature, request.sampling.top_k) == (0.25, 7)
    page.reload()
    page.expect_all(".user .text", ["shared", "from the second", "from the first"])
    page.expect_all("#chats a", ["apart", "shared"])


def test_wrong_key_is_called_wrong_and_mended_in_place(page):
    with serve_models(api_key="sesame") as server:
        server.model.script = "*Open.*"
        page.load(server.url)
        page.expect("#key-form", "This server needs an API key.")
        for key in ("ses\u200bame", "wrong", "ключ"):
            page.insert(key)
            page.press(ENTER)
            page.expect("#key-form", "The key is wrong.")
            assert ("invisible or non-Latin" in page.text("#key-form")) == (key != "wrong")
        page.insert(" sesame ")
        page.press(ENTER)
        page.expect("#model", "org/scripted")
        page.ask("a")
        page.expect_all(".text em", ["Open."])

        page.evaluate("sessionStorage.clear()")
        page.reload()
        page.expect(".plain", "*Open.*")
        page.overwrite("#key-form input", "sesame")
        page.press(ENTER)
        page.expect_all(".text em", ["Open."])
