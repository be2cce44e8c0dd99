import json

import pytest

import tiny
from indexcache.cli import main
from indexcache.convert import convert


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return tiny.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def converted(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dsa")
    convert(str(source), folder, top_k=8)
    return folder


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        self.capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *self.capsys.readouterr()

    def text(self, *arguments):
        status, out, err = self.run(*arguments)
        assert status == 0, err
        return out

    def json(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def error(self, *arguments):
        status, out, err = self.run(*arguments)
        assert (bool(status), out, err.count("\n")) == (True, "", 1), err
        return err


@pytest.fixture
def cli(capsys):
    return Command(capsys)
