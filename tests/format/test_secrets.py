"""No secret in `config=` is stored or logged, and ordinary settings are."""

import argparse
import subprocess

import pytest
import yaml
from kit import reseal
from omegaconf import OmegaConf

import waypost
from waypost.format.record import Attachment

NAMES = """
    password dbPassword DB_PASSWD pwd pass db_pass passphrase secret secretKey client_secret clientsecret
    SECRET_ACCESS_KEY
    token wandb_token hfToken HF_TOKEN use_auth_token push_to_hub_token telegram_bot_token refreshToken authtoken
    api_key apikey APIKey api_keys x-api-key wandb_key OPENAI_KEY aws_access_key_id account_key private_key sas_token
    credentials creds auth Authorization cookie connection_string connectionString conn_str sentry_dsn webhook_url
    HF_TOKEN_READ hf_token_write token_value auth_header gemini_key groq_key pg_pass ftp_pass
"""
TEXTS = [
    "postgres://me:DUMMY@db/x",
    "https://me@corp.example:DUMMY@host/x",
    "mysql://me:1234#DUMMY@host/x",
    "https:/me:DUMMY@host/x",
    "curl -u me:DUMMY host",
    "me:DUMMY@tcp(host)/db",
    "redis://:DUMMY@host:6379",
    "mongodb+srv://me:p@ss/DUMMY@db/x",
    "https://DUMMYDUMMYDUMMYDUMMY@github.com/a/b.git",
    "https://b.s3.amazonaws.com/k?X-Amz-Credential=DUMMY&X-Amz-Signature=DUMMY&X-Amz-Security-Token=DUMMY",
    "https://a.blob.core.windows.net/c?sv=2024&sig=DUMMY",
    "https://maps.example/api?key=DUMMY",
    "https://hooks.slack.com/services/T0/B0/DUMMY",
    "AccountName=a;AccountKey=DUMMY==;EndpointSuffix=core.windows.net",
    "python train.py --hf-token DUMMY --lr 1",
    "HF_TOKEN=DUMMY",
    '{"api_key": "DUMMY"}',
    "Authorization: Bearer DUMMY",
    "hf_DUMMYDUMMYDUMMYDUMMYDUMMY",
]
ORDINARY = {
    **{f"{name}_token": "</s>" for name in ("eos", "bos", "pad", "unk", "mask", "instance")},
    "pad_token": "PAD",
    "eop_token": "eop",
    "query_token": "Q:",
    "instance_token": "sks",
    "target_token": "yes",
    "sort": {"key": "length"},
    "docker": "run -u 1000:1000 image",
    "eosToken": "END",
    "eos_token_id": 2,
    "max_tokens": 9,
    "num_tokens": "1B",
    "tokenizer": "gpt2",
    "special_tokens": ["a"],
    "tokens_per_step": 8,
    "token_budget": "1B",
    "use_auth_token": True,
    "hub_token": None,
    "key": "loss",
    "sort_key": "length",
    "metric_key": "f1",
    "keys": ["image"],
    "author": "me",
    "forward_pass": "fast",
    "password_file": "/run/x",
    "data": "s3://bucket/a@1",
    "db": "http://host:80/a@b",
    "repo": "ssh://git@host/a",
    "columns": ["token", "label", "id"],
    "prompt": "Answer: yes",
    "cmd": "train --eos-token END --lr=1",
}


def stored(run, config):
    with waypost.Checkpointer(run, {}, config=config) as checkpointer:
        return checkpointer.save(1).wait().config


@pytest.mark.parametrize("make", [dict, OmegaConf.create, lambda each: argparse.Namespace(**each)])
def test_secrets_are_hidden_and_settings_stay(run, make):
    secrets = dict.fromkeys(NAMES.split(), "DUMMY") | {
        "texts": TEXTS,
        "nested": [{"credentials": {"user": {"anything": ["DUMMY"]}}, "api_keys": ["DUMMY"], "password": 123456}],
        "by_parent": {"wandb": {"key": "DUMMY"}, "tokens": {"hf": "DUMMY"}, "keys": {"openai": "DUMMY"}},
        "unheard_of_key": "DUMMY0123456789abcdef0123",
        "argv": ["train.py", "--password", "DUMMY", "--lr", "1"],
        "env": [{"name": "HF_TOKEN", "value": "DUMMY"}],
        "headers": [["Authorization", "DUMMY"]],
    }
    config = stored(run, make({"ordinary": ORDINARY, **secrets}))
    text = next(run.glob("*/config.yaml")).read_text()
    assert [line for line in text.splitlines() if "DUMMY" in line or "123456" in line] == []
    assert config["ordinary"] == ORDINARY and config["argv"] == ["train.py", "--password", "(hidden)", "--lr", "1"]
    assert config["texts"][0] == "postgres://me:(hidden)@db/x"


def test_omegaconf_is_resolved_as_far_as_it_can_be(run, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "DUMMY")
    config = {"lr": 1, "b": ["${lr}"], "out": "???", "api_key": "${oc.env:SOME_KEY}", "later": "${nowhere}"}
    assert stored(run, OmegaConf.create(config)) == config | {"b": [1], "api_key": "(hidden)"}


def test_a_secret_that_an_earlier_checkpoint_holds_is_not_logged_as_a_change(run, caplog):
    stored(run, {"lr": 1})
    (folder,) = run.glob("step_*")
    (folder / "config.yaml").write_bytes(data := yaml.safe_dump({"lr": 1, "wandb_token": "DUMMY"}).encode())
    reseal(
        folder / "checkpoint.json",
        lambda record: record.update(config={"size": len(data), "hash": Attachment.of(data).hash}),
    )
    with waypost.Checkpointer(run, {}, config={"lr": 2, "wandb_token": "DUMMY"}) as checkpointer:
        checkpointer.resume()
    assert "lr: 1 -> 2" in caplog.text and "wandb_token" not in caplog.text


def test_an_exception_in_a_config_is_stored_by_its_type_alone(run):
    error = subprocess.CalledProcessError(1, ["mysql", "zq9Xk27"])
    assert waypost.save(run, {}, config={"last": error}).config == {"last": "subprocess.CalledProcessError"}
