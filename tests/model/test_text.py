from torchrepro.model import text


def test_control_characters_are_spelt_out():
    assert text.printable("a\x1b[2J\rb\n\u202eé") == "a\\x1b[2J\\rb\n\\u202eé"
