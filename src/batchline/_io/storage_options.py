"""What a user's `storage_options` and the environment say about a URL."""

import json
import os
import pickle
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeAlias

from batchline._io.folders import hashed
from batchline._io.locations import environment_prefix

Options: TypeAlias = Mapping[str, object] | None
Settings: TypeAlias = dict[str, object]

CLIENT_OPTION = re.compile(
    r"allow_(http|invalid_certificates)|(connect_|read_|pool_idle_)?timeout|http1_only|user_agent|randomize_addresses"
    r"|http2_(only|keep_alive_(interval|timeout|while_idle)|max_frame_size)|pool_max_idle_per_host|root_certificate"
    r"|proxy_(url|ca_certificate|excludes)|default_(headers|content_type)"
)
_PREFIX = re.compile(r"^(aws_|google_|azure_(storage_)?)")
_ALIASES = {"endpoint_url": "endpoint", "base_url": "endpoint", "sas_token": "sas_key"}
_SIGNS_ALONE = re.compile(
    r"(account|master|access|sas)_key|(bearer_)?token|service_account(_key|_path)?|application_credentials"
    r"|client_secret|federated_token_file|credential_provider"
)
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|millis|[smhd])[a-z]*\s*")


def plain_name(name: str) -> str:
    """One spelling for an option or variable, of the several that obstore takes."""
    name = _PREFIX.sub("", name.lower())
    return _ALIASES.get(name, name)


def section(options: Options, name: str) -> Settings:
    """A dict within the options."""
    if not isinstance(found := (options or {}).get(name) or {}, Mapping):
        raise TypeError(f"{name} in storage_options must be a dict, not {type(found).__name__}")
    return dict(found)


def is_on(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes", "y", "on")


def seconds(name: str, value: object) -> float:
    """A duration as obstore takes it: a `timedelta`, or text such as "1m 30s"."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str) or not value or _DURATION.sub("", value):
        raise ValueError(f'{name} in storage_options must be a timedelta or text such as "30s", not {value!r}')
    return sum(float(count) * _SECONDS_IN.get(unit, 0.001) for count, unit in _DURATION.findall(value))


def store_options(options: Options) -> Settings:
    """The options that are for a bucket alone, under the names that the user gave them."""
    given = {**section(options, "config"), **(options or {})}
    sections = ("config", "client_options", "retry_config")
    return {n: value for n, value in given.items() if n not in sections and not CLIENT_OPTION.fullmatch(plain_name(n))}


def client_options(url: str, options: Options) -> Settings:
    """The options of the HTTP client. As in obstore's variables, they may stand among the store's."""
    loose = {**_variables(url), **section(options, "config"), **(options or {})}
    found = {plain_name(name): value for name, value in loose.items() if CLIENT_OPTION.fullmatch(plain_name(name))}
    found |= {name.lower(): value for name, value in section(options, "client_options").items()}
    if unknown := [name for name in found if not CLIENT_OPTION.fullmatch(name)]:
        raise ValueError(f"the client_options in storage_options have no {unknown[0]!r}")
    return {"connect_timeout": timedelta(seconds=10), "read_timeout": timedelta(seconds=60), **found}


def store_settings(url: str, options: Options) -> Settings:
    """A bucket's settings by their plain names: the options, and what they leave to the environment."""
    ignored = overridden_variables(url, options)
    variables = {plain_name(name): value for name, value in _variables(url).items() if name not in ignored}
    if "endpoint_url_s3" in variables:
        variables["endpoint"] = variables.pop("endpoint_url_s3")
    settings = {**variables, **{plain_name(name): value for name, value in store_options(options).items()}}
    return _google_emulator(settings) | settings


def _google_emulator(settings: Settings) -> Settings:
    """An emulator of Google's store is usually named within a service account's key."""
    path = settings.get("service_account") or settings.get("service_account_path")
    try:
        key = json.loads(Path(str(path)).read_bytes() if path else str(settings["service_account_key"]))
        return {"endpoint": key["gcs_base_url"], "skip_signature": key.get("disable_oauth")}
    except (OSError, ValueError, KeyError, TypeError):  # obstore says what is wrong with a key
        return {}


def hub_endpoint(options: Options) -> str:
    return str((options or {}).get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def overridden_variables(url: str, options: Options) -> list[str]:
    """The variables that obstore would put above the options, or mix into them."""
    given = {plain_name(name): value for name, value in store_options(options).items() if value is not None}
    variables = {name: plain_name(name) for name in _variables(url)}
    losers = {"endpoint_url_s3", "use_emulator"} if "endpoint" in given else set()
    if "default_region" in given:
        losers.add("region")
    if environment_prefix(url) == "AWS_":
        if given.keys() & {"access_key_id", "credential_provider"}:
            losers.add("skip_signature")
        # A session token belongs to the keys beside it.
        if (key := given.get("access_key_id")) and os.environ.get("AWS_ACCESS_KEY_ID", key) != key:
            losers |= {"session_token", "token"}
    elif any(map(_SIGNS_ALONE.fullmatch, given)):
        losers |= {"skip_signature", *filter(_SIGNS_ALONE.fullmatch, variables.values())}
    return [name for name, plain in variables.items() if plain in losers]


def _variables(url: str) -> dict[str, str]:
    prefix = environment_prefix(url)
    return {name: os.environ.get(name, "") for name in os.environ if name.startswith(prefix)} if prefix else {}


def portable(options: Options) -> Settings | None:
    """A copy of the options that can be pickled, whatever their credential provider holds."""
    if options is None:
        return None
    if callable(provider := options.get("credential_provider")) and not isinstance(provider, PortableProvider):
        return {**options, "credential_provider": PortableProvider(provider)}
    return dict(options)


class PortableProvider:
    """A credential provider that, if it cannot be pickled itself, sends its current keys instead.

    boto3's holds locks and connections once its keys are temporary.
    """

    def __init__(self, provider: Callable[[], Settings], name: str = "") -> None:
        self.provider, self._name = provider, name or repr(provider)
        self.config: Settings = getattr(provider, "config", {})  # obstore takes the region from there
        self._keys: Settings = {}

    def __call__(self) -> Settings:
        expiry = self._keys.get("expires_at")
        if not isinstance(expiry, datetime) or expiry < datetime.now(UTC) + timedelta(minutes=10):
            self._keys = self.provider()
        return self._keys

    def __repr__(self) -> str:
        return self._name  # the same in each copy, so that the copies share a store

    def __reduce__(self) -> tuple[Callable[[bytes, str], "PortableProvider"], tuple[bytes, str]]:
        import cloudpickle

        try:
            return _unpickled, (cloudpickle.dumps(self.provider), self._name)
        except (TypeError, pickle.PicklingError):
            fixed = _FixedKeys({**self(), "expires_at": None}, self.config)
            return _unpickled, (pickle.dumps(fixed), hashed(repr(fixed.keys)))


class _FixedKeys:
    def __init__(self, keys: Settings, config: Settings) -> None:
        self.keys, self.config = keys, config

    def __call__(self) -> Settings:
        return self.keys


def _unpickled(provider: bytes, name: str) -> PortableProvider:
    return PortableProvider(pickle.loads(provider), name)
