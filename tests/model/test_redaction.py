import pytest

from torchrepro.model.cells.redaction import Redactor, secrets_in


@pytest.mark.parametrize(
    ("said", "published"),
    [
        ("at /opt/env/lib/conv.py:3", "at conv.py:3"),
        ("no file '/data/my set/x.bin'", "no file 'x.bin'"),
        ("in /home/ada l/work/case.py", "in case.py"),
        ("in /home/ada l/notes/a.pt, /home/ada l/b.pt", "in a.pt, b.pt"),
        ("ada on node-7 failed", "<name> on <name> failed"),
        ("adaptive pooling, a / b, q/k/v", "adaptive pooling, a / b, q/k/v"),
        (
            "see https://u:pw@example.org/a/b?token=abc",
            "see https://example.org/a/b?token=<secret>",
        ),
        ("g++ -I/opt/env/include -L/home/ada l/lib -O3/x", "g++ -Iinclude -Llib -O3/x"),
        ("key 12345678abc", "key <secret>"),
    ],
)
def test_redaction(said, published):
    redactor = Redactor(["ada", "node-7"], ["/home/ada l/work"], ["12345678abc"], ["/home/ada l"])
    assert redactor.text(said) == published


@pytest.mark.parametrize(
    ("said", "posted"),
    [
        ("t.py --hf-token abc --data /root/set", "t.py --hf-token <secret> --data ~/set"),
        ("['up', '--api_key', 'abc', '--lr=1']", "['up', '--api_key', '<secret>', '--lr=1']"),
        (
            "t.py --db-password=x wandb.api_key=abc",
            "t.py --db-password=<secret> wandb.api_key=<secret>",
        ),
        ('login(token="abc")', 'login(token="<secret>")'),
        ("{'auth_token': 'abc'}", "{'auth_token': '<secret>'}"),
        ("401 for hf_" + "a" * 34, "401 for <secret>"),
        ("https://a.org/x?X-Amz-Signature=abc&n=1", "https://a.org/x?X-Amz-Signature=<secret>&n=1"),
        ("--python=/root/env file:///root/a.whl", "--python=~/env ~/a.whl"),
        ("--max-tokens 5 --tokenizer gpt2 --pad-token x --use-auth-token --lr 1", None),
        ("/rootless/a /opt/root/a hf_hub_download(eos_token=3)", None),
    ],
)
def test_an_answer_keeps_its_paths_and_loses_its_secrets(said, posted):
    assert Redactor(homes=["/root"]).answer({"a": [said, 1]}) == {"a": [posted or said, 1]}


def test_a_secret_of_the_command_or_a_variable_is_hidden_wherever_it_turns_up():
    environ = {"API_KEY": "in-a-variable", "TOKENIZER_NAME": "bert-base-cased"}
    environ |= {"MAX_TOKENS": "10000000", "INPUT_KEY": "input_ids"}
    words = ["--token", "after-a-flag", "--hub_token=after-a-sign", "--model", "resnet-fifty"]
    redactor = Redactor(secrets=secrets_in(environ, words))
    said = "f(token=x)  # in-a-variable after-a-flag after-a-sign bert-base-cased resnet-fifty"
    assert redactor.source("input_ids[:10000000]") == "input_ids[:10000000]"
    assert redactor.source(said) == f"f(token=x)  # {'<secret> ' * 3}bert-base-cased resnet-fifty"
    assert redactor.source("input_ids[:10000000]") == "input_ids[:10000000]"
