"""What the operator chooses. Each field is also read from the environment, as APICHECK_<NAME>."""

from pathlib import Path
from typing import Literal

from pydantic import ByteSize, DirectoryPath, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from checker.errors import OptionError
from checker.options import Options


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="APICHECK_", env_ignore_empty=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    data_dir: Path = Path("apicheck-jobs")
    dump_root: DirectoryPath | None = None
    token: str | None = Field(None, pattern="^[!-~]+$")
    device: str = "auto"
    workers: int | None = None
    ray: str | None = None
    max_memory: float | None = None  # GiB for all workers together
    max_upload: ByteSize = Field(ByteSize(4 * 2**30), gt=0)
    max_unpacked: ByteSize = Field(ByteSize(32 * 2**30), gt=0)
    max_queue: int = Field(1000, ge=1)  # unfinished jobs, uploads under way included
    max_running: int = Field(4, ge=1, le=64)
    trial_seconds: float = Field(30, gt=0)
    retention_days: float | None = Field(None, gt=0, le=36500)
    log_level: Literal["INFO", "WARNING", "ERROR"] = "INFO"


def load_settings(**given: object) -> Settings:
    """The environment's settings, overridden by those given that are not None."""
    try:
        settings = Settings(**{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]
    except ValidationError as error:
        problems = (f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise OptionError("invalid setting " + "; ".join(problems)) from None
    Options(device=settings.device, workers=settings.workers, max_memory=settings.max_memory)
    settings.data_dir = settings.data_dir.resolve()
    settings.dump_root = settings.dump_root and settings.dump_root.resolve()
    return settings
