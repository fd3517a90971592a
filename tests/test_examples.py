import re

from support import ROOT

import graphedit
from tools.examples import changing_vocabulary, language_model


def test_the_language_model(server, tmp_path, capsys):
    language_model.main(ROOT / "docs" / "redis.md", tmp_path, server.url)
    head, *tails, verdict = capsys.readouterr().out.splitlines()
    assert head.endswith("32]: --keep names it")
    assert [line.endswith("moved to Redis") for line in tails] == [True, True]
    assert verdict == "1 output identical on 256 rows"
    assert "the" in (tmp_path / "vocabulary.txt").read_text().split()[:3]


def test_the_changing_vocabulary(server, tmp_path, capsys):
    changing_vocabulary.main(tmp_path, server.url)
    out = capsys.readouterr().out
    whole, *deltas = map(int, re.findall(r"(\d+) keys written", out))
    assert whole == 2001 and 20 < deltas[0] < deltas[1] < 400
    assert re.findall(r"serving version (\d)", out) == ["1", "2", "3", "2"]
    assert [(v.version, v.base_version) for v in graphedit.versions(server.url)] == [
        ("1", None),
        ("2", "1"),
    ]
