"""NASA's C-MAPSS dataset (Saxena et al. 2008): its columns, and the download and verification of its twelve files."""

import functools
import hashlib
import io
import logging
import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import platformdirs

from cmapss_jax.errors import InputError, escape_control_characters, logger
from cmapss_jax.io.atomic import atomic_write

SUBSETS = ("FD001", "FD002", "FD003", "FD004")
SETTING_NAMES = ("altitude", "mach", "throttle")
SENSOR_DESCRIPTIONS = {
    "T2": ("Fan inlet temperature", "°R"),
    "T24": ("LPC outlet temperature", "°R"),
    "T30": ("HPC outlet temperature", "°R"),
    "T50": ("LPT outlet temperature", "°R"),
    "P2": ("Fan inlet pressure", "psia"),
    "P15": ("Bypass duct pressure", "psia"),
    "P30": ("HPC outlet pressure", "psia"),
    "Nf": ("Fan speed", "rpm"),
    "Nc": ("Core speed", "rpm"),
    "epr": ("Engine pressure ratio", "ratio"),
    "Ps30": ("HPC outlet static pressure", "psia"),
    "phi": ("Fuel flow over Ps30", "pps/psi"),
    "NRf": ("Corrected fan speed", "rpm"),
    "NRc": ("Corrected core speed", "rpm"),
    "BPR": ("Bypass ratio", "ratio"),
    "farB": ("Burner fuel-air ratio", "ratio"),
    "htBleed": ("Bleed enthalpy", "no unit"),
    "Nf_dmd": ("Demanded fan speed", "rpm"),
    "PCNfR_dmd": ("Demanded corrected fan speed", "rpm"),
    "W31": ("HPT coolant bleed", "lbm/s"),
    "W32": ("LPT coolant bleed", "lbm/s"),
}
COLUMN_NAMES = ("unit", "cycle", *SETTING_NAMES, *SENSOR_DESCRIPTIONS)

MIRROR_URLS = (
    "https://data.nasa.gov/docs/legacy/CMAPSSData.zip",
    "https://zenodo.org/records/15346912/files/CMAPSSData.zip?download=1",
    "https://phm-datasets.s3.amazonaws.com/NASA/6.+Turbofan+Engine+Degradation+Simulation+Data+Set.zip",
)
# NASA has repacked the archive before, so the checksums are of the files and not of the archive.
SHA256 = {
    "RUL_FD001.txt": "a19c8ec94931949d0485bdc35118206e9c81c4547b422efb9cf86f4ceddbceca",
    "RUL_FD002.txt": "c851dd96a6ea6998d3c4a8f834d3c8013aa90e93a6ed950dc826ad0655b2906b",
    "RUL_FD003.txt": "df1e0566306b174a2de41c67a3e7a51877889598b78643fc3e5685259091b7cb",
    "RUL_FD004.txt": "196b836b85a95ac7fdbbf29c5fdf1657382eafa445644d114ffaaf50dc2975e1",
    "test_FD001.txt": "3cda7109ce17bafb5443f2ac926cfcf88154b941b8c4cf95eb55d1ddd6f52851",
    "test_FD002.txt": "de7b5bf7e998a985c378488480528b7c02cff1406a46740def362dda8d9b4e02",
    "test_FD003.txt": "299babd63c8d987cef079c4a425429f33b3a34797d803bbe2ad48c29dbd0d790",
    "test_FD004.txt": "1dc675fff0624bac10786927c6715b37d1297657137400d2b1a3138d777a3ba5",
    "train_FD001.txt": "963b5e22825b34d8b21c69e1aeb4af3e647050eb672ee8834ba4b5d91d2de0f8",
    "train_FD002.txt": "dac6c4dbc4e7c1bdeb5747da3d313d05c395bb99801b44a002b26a2ba13d788f",
    "train_FD003.txt": "2abbe9968cc5e8eb091980f51b20f62bb4127336d3482cb52071d53bf23329e2",
    "train_FD004.txt": "27ef6160b6a1dcb2613a88de9c239f763b223f02cdc41dc5cdedc5dc189b6218",
}
_MAX_MEMBER_BYTES = 2**26
_RETRY_COUNT = 2  # per mirror
_MANUAL_DOWNLOAD_HELP = (
    f"Download CMAPSSData.zip from {MIRROR_URLS[0]} and pass it, or the extracted directory, as --data_dir or "
    "CMAPSS_DATA_DIR."
)

type _FileReaders = Iterator[tuple[str, Callable[[], bytes]]]


class _DamagedArchiveError(InputError):
    """A zip file is truncated or corrupt."""


def describe_sensor(sensor_name: str) -> str:
    """Returns `sensor_name`, followed by its physical quantity and unit of measurement if it is a C-MAPSS sensor."""
    if sensor_name not in SENSOR_DESCRIPTIONS:
        return sensor_name
    quantity, measurement_unit = SENSOR_DESCRIPTIONS[sensor_name]
    return f"{sensor_name}: {quantity} ({measurement_unit})"


def get_subset_name(data: object) -> str | None:
    """Returns the subset that `data` names, ignoring case, or None."""
    return data.upper() if isinstance(data, str) and data.upper() in SUBSETS else None


def resolve_data_path(data_dir: str | Path | None) -> Path | None:
    """Returns the directory or zip file given by `data_dir` or $CMAPSS_DATA_DIR, or None if neither is set."""
    data_path = data_dir or os.environ.get("CMAPSS_DATA_DIR")
    return Path(data_path).expanduser() if data_path else None


def read_file(name: str, data_dir: str | Path | None = None) -> bytes:
    """Reads and verifies one file from `data_dir`, or else from the cache, which is downloaded on first use."""
    data_path = resolve_data_path(data_dir) or download()
    content = _read_files(data_path, [name]).get(name)
    if content is None:
        raise InputError(
            f"{name} is not in {escape_control_characters(data_path)}. Run `cmapss download`. "
            f"Offline: {_MANUAL_DOWNLOAD_HELP}"
        )
    if not _matches_checksum(name, content):
        raise InputError(
            f"{name} in {escape_control_characters(data_path)} is not NASA's original: its hash differs. Run "
            "`cmapss download` to restore it, or pass the file's path as --data to use it unverified."
        )
    return content


def download(data_dir: str | Path | None = None, sources: Sequence[str] = MIRROR_URLS, progress: bool = True) -> Path:
    """Downloads the C-MAPSS files that are missing or fail their SHA-256 check.

    Args:
        data_dir: Destination directory. Defaults to $CMAPSS_DATA_DIR, or else the user's cache directory.
        sources: URLs of the archive, tried in order.
        progress: Whether to log each download.

    Returns:
        The directory that contains the files.
    """
    directory = resolve_data_path(data_dir) or platformdirs.user_cache_path("cmapss_jax")
    existing_files = _read_files(directory, list(SHA256))
    missing_names = [name for name in SHA256 if not _matches_checksum(name, existing_files.get(name, b""))]
    if not missing_names:
        return directory
    if directory.is_file():
        raise InputError(f"{escape_control_characters(directory)} is a file. Pass a directory as --data_dir.")
    error_messages = []
    for url in sources:
        if progress:
            logger.info(f"Downloading 12 MB from {escape_control_characters(url)}")
        try:
            files = _fetch_archive(url)
        except (OSError, ValueError) as error:  # the errors of requests are OSErrors, and state the HTTP status
            error_messages.append(escape_control_characters(f"{url}: {error}"))
            continue
        for name in missing_names:
            if (directory / name).exists():
                logger.warning(f"{name} was not NASA's original. It is kept as {name}.changed.")
                (directory / name).replace(directory / f"{name}.changed")
            with atomic_write(directory / name) as temporary_path:
                temporary_path.write_bytes(files[name])
        return directory
    causes = "\n  ".join(error_messages)
    raise InputError(f"The download failed from every mirror:\n  {causes}\n{_MANUAL_DOWNLOAD_HELP}")


def _matches_checksum(name: str, content: bytes) -> bool:
    # Git and editors may convert line endings, which changes no value.
    variants = (content, content.replace(b"\r\n", b"\n"))
    return any(hashlib.sha256(variant).hexdigest() == SHA256[name] for variant in variants)


def _read_files(data_path: Path, names: Sequence[str]) -> dict[str, bytes]:
    """Returns the content of each of `names` that exists in a directory or zip file."""
    files: dict[str, bytes] = {}
    try:
        for name, read_content in _iterate_files(data_path):
            if name in names and name not in files:
                files[name] = read_content()
            if len(files) == len(names):
                break
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        cause = escape_control_characters(f"{data_path} contains a truncated or damaged zip ({error})")
        raise _DamagedArchiveError(f"{cause}. Delete the zip. {_MANUAL_DOWNLOAD_HELP}") from None
    return files


def _iterate_files(data_path: Path) -> _FileReaders:
    if data_path.is_dir():
        for path in (*data_path.glob("*.txt"), *data_path.glob("*/*.txt")):
            yield path.name, path.read_bytes
    archive_paths: Iterable[Path] = [data_path] if data_path.is_file() else data_path.glob("CMAPSS*.zip")
    for archive_path in archive_paths:
        yield from _iterate_members(zipfile.ZipFile(archive_path), open_nested=True)


def _iterate_members(archive: zipfile.ZipFile, open_nested: bool) -> _FileReaders:
    with archive:
        for member in archive.infolist():
            name = Path(member.filename).name
            if member.file_size > _MAX_MEMBER_BYTES or name.startswith("."):
                continue
            if open_nested and name.endswith(".zip"):
                yield from _iterate_members(zipfile.ZipFile(io.BytesIO(archive.read(member))), open_nested=False)
            yield name, functools.partial(archive.read, member)


def _fetch_archive(url: str) -> dict[str, bytes]:
    """Downloads one archive and returns its verified files. pooch retries on a network error or a ValueError."""
    import pooch

    files: dict[str, bytes] = {}

    def download_and_verify(url: str, archive_path: str, fetcher: pooch.Pooch | None) -> None:
        # Zenodo has rejected the default User-Agent of requests.
        pooch.HTTPDownloader(timeout=30, headers={"User-Agent": "cmapss_jax"})(url, archive_path, fetcher)
        try:
            files.update(_read_files(Path(archive_path), list(SHA256)))
        except _DamagedArchiveError:
            raise ValueError("the response is not a complete zip file") from None
        for name in SHA256:
            if not _matches_checksum(name, files.get(name, b"")):
                raise ValueError(f"{name} is missing or has the wrong hash")

    # pooch logs its progress, with temporary paths, through a separate handler.
    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    pooch.get_logger().addFilter(is_warning)
    try:
        with tempfile.TemporaryDirectory() as directory:
            name = "CMAPSSData.zip"
            fetcher = pooch.create(
                directory, base_url="", registry={name: None}, urls={name: url}, retry_if_failed=_RETRY_COUNT
            )
            fetcher.fetch(name, downloader=download_and_verify)
    finally:
        pooch.get_logger().removeFilter(is_warning)
    return files
