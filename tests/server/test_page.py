"""The page at `/`, in a real browser."""

import os
import re
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import mmdecode as mm
from tests.conftest import unavailable
from tests.support import literate, tiny
from tests.support.serving import serving

QUIET = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
HOSTILE = "😀 <img src=x onerror=alert(1)> <b>A dog is here.</b>"


@pytest.fixture(scope="module")
def browser():
    driver, binary = shutil.which("chromedriver"), shutil.which("chromium") or shutil.which("google-chrome")
    if not driver or not binary:
        unavailable("Chromium and its driver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (*QUIET.split(), "disable-sync", *["no-sandbox"] * is_root):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Parrot(mm.Guide):
    def guide(self, scores, evidence):
        tokens = [*literate.vlm().adapter.tokenize(HOSTILE), 3]
        scores = scores.clone()
        scores[range(len(scores)), [tokens[min(at, len(tokens) - 1)] for at in evidence.positions]] += 1000
        return scores


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def texts(browser, selector):
    return [element.get_property("textContent") for element in find(browser, selector)]


def type_into(element, text):
    element.clear()
    element.send_keys(text)


def ask(browser, *methods):
    for field, spec in zip(find(browser, ".methods"), methods, strict=True):
        type_into(field, spec)
    find(browser, "#ask")[0].click()
    WebDriverWait(browser, 60, 0.05).until(lambda _: texts(browser, "#ask") == ["Ask"])


def test_two_method_sets_stream_side_by_side_and_the_models_text_stays_text(browser, tmp_path):
    tiny.picture(0).save(path := tmp_path / "photo.png")
    with serving(literate.vlm(), api_key="sesame", presets={"parrot": Parrot()}) as server:
        browser.get(server.url)
        (key,) = find(browser, "#key")
        WebDriverWait(browser, 60, 0.05).until(lambda _: key.is_displayed())
        key.send_keys("sesame\t")
        find(browser, "#file")[0].send_keys(str(path))
        WebDriverWait(browser, 60, 0.05).until(lambda _: find(browser, "#photo")[0].is_displayed())
        browser.get_log("browser")  # the 401 that showed the key's field

        ask(browser, "none", "parrot+verify:mark=true,threshold=999")
        question = find(browser, "#question")[0].get_property("value")
        assert texts(browser, ".answer") == [literate.vlm().ask(path, question, max_new_tokens=128).text, HOSTILE]
        assert "dog" in texts(browser, ".answer mark") and not find(browser, ".answer :not(mark)")
        assert all(re.match(r"\d+ tokens in [\d.]+ s · first after", line) for line in texts(browser, ".speed"))
        assert texts(browser, "#model") == ["tiny"] and not browser.get_log("browser")
        fetched = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
        assert all(name.startswith(server.url) for name in fetched)

        ask(browser, "<i>vdc</i>", "parrot")
        assert "Unknown method '<i>vdc</i>'" in texts(browser, ".side .error")[0]
        assert texts(browser, ".answer") == ["", HOSTILE] and not find(browser, "i, mark")
