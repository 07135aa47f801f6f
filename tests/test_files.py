import pytest

from tunnelprobe import InputError
from tunnelprobe.files import decode_text

# Short, or so full of symbols and accents that a guess by language goes wrong.
WESTERN = [
    "path\nÅ\n",
    "path;label\n×;×",
    "a\tb\n°C\t±\n",
    "path,label\n™,x\nœuf,œuf",
    "text,label\nUn café très apprécié,1",
]
OTHER = [
    "path\nÉÉ",
    "path;label\n犬の写真;0.25\nÉÉ;ÉÉ\n犬の写真;犬の写真\nx;x",
    "path\nقطة\nقطة\npets\nlayer1.0",
]
COLOURED = "path,label\np0.png,\x1b[32mbeagle\x1b[0m\np1.png,pug\np2.png,toy poodle\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_small_and_odd_texts_are_read_as_saved(encoding, end):
    for text in WESTERN + OTHER * (encoding in UNICODE):
        assert decode_text(text.replace("\n", end).encode(encoding), "t.csv") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_at_the_very_end_of_a_long_file_counts(encoding):
    text = "path,label\n" * 50_000 + "a,café"
    assert decode_text(text.encode(encoding), "t.csv") == text


@pytest.mark.parametrize("text", ["", "a,b\n1,2\x1a", "a \x1b[31mred\x1b[0m word", "x~{ab~}+AGE-", COLOURED])
def test_plain_text_stays_as_it_is_and_gets_no_note(text, caplog):
    with caplog.at_level("INFO", "tunnelprobe"):
        assert decode_text(text.encode(), "t.csv") == text
    assert caplog.text == ""


@pytest.mark.parametrize("data", [b"a,b\n\x81\x8d,1", "a,b\n1,2".encode("utf-16")[:-1]])
def test_bytes_that_are_no_text_are_refused(data):
    with pytest.raises(InputError, match=r"t\.csv is not text"):
        decode_text(data, "t.csv")


@pytest.mark.parametrize(
    ("encoding", "sentence"),
    [
        ("gbk", "今天的天气很好 我们去公园散步"),
        ("cp932", "今日は天気がよいので散歩します"),
        ("cp1251", "Сегодня хорошая погода, и мы гуляем"),
        ("cp1250", "Dziś świeci słońce, więc idę na spacer"),
        ("cp1254", "Bugün hava çok güzel, güneş doğuyor, yürüyüşe gideceğiz"),
    ],
)
def test_another_code_page_is_refused_and_not_read_as_a_western_one(encoding, sentence):
    text = "text,label\n" + "".join(f"{sentence} {row},{row % 2}\n" for row in range(10))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decode_text(text.encode(encoding), "t.csv")
