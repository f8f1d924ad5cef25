"""TensorFlow Federated's HDF5 files: a file for each split, with arrays at /examples/CLIENT/FEATURE."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vmfl.data import characters, files
from vmfl.data.columns import Columns
from vmfl.data.inputs import gathered
from vmfl.data.joining import join
from vmfl.data.objects import as_array, as_labels
from vmfl.data.splits import Split, listed
from vmfl.utils.errors import VmflError, brief
from vmfl.utils.extras import import_extra


def read_folder(root: Path, paths: Sequence[Path], columns: Columns) -> dict[str, Split]:
    splits = files.split_files(root, paths)
    for own in splits.values():
        if len(own) > 1:
            names = listed(path.name for path in own)
            raise VmflError(f"{root}: has several files for one split ({names}); give them as data and test_data")
    return {name: read(own[0], columns) for name, own in splits.items()}


def read(path: Path, columns: Columns) -> Split:
    h5py = import_extra("h5py", "hdf5", f"reading {path}")
    try:
        with h5py.File(path, "r") as file:
            if not isinstance(examples := file.get("examples"), h5py.Group):
                raise VmflError(
                    f"{path}: needs a group named examples, with a group for each client in it, "
                    f"but holds {listed(file) or 'nothing'}"
                )
            clients = {}
            for client, group in examples.items():
                clients[client] = dict(group) if isinstance(group, h5py.Group) else {}
                if not clients[client] or not all(isinstance(one, h5py.Dataset) for one in clients[client].values()):
                    raise VmflError(f"{path}: examples/{client} must be a group of arrays, such as pixels and label")
            return join(str(path), _parts(path, clients, columns))
    except OSError as error:
        raise VmflError(f"{path}: not a readable HDF5 file, or cut short ({brief(error)})") from error


def _parts(path: Path, clients: dict[str, dict[str, Any]], columns: Columns) -> list[tuple[str, Split]]:
    """Each client's samples. Arrays of inputs are left in the file, for `join` to copy straight to their place."""
    if columns.client:
        raise VmflError(f"{path}: its groups are the clients, so leave out the task's client_column")
    features = list(dict.fromkeys(name for arrays in clients.values() for name in arrays))
    is_running_text = features == ["snippets"]  # as in Shakespeare
    needed = features
    if features and not is_running_text:
        roles = columns.roles(features, str(path))
        needed = [*roles.inputs, roles.label]
    parts = []
    for client, arrays in clients.items():
        source = f"{path}, client {client}"
        if lacking := [name for name in needed if name not in arrays]:
            raise VmflError(f"{source}: lacks {' and '.join(lacking)}")
        x = arrays[needed[0]]
        if is_running_text != (x.dtype.kind in "OS"):
            wanted = "text" if is_running_text else "numbers; turn text into token ids"
            raise VmflError(f"{source}: {needed[0]} must be {wanted}")
        if is_running_text:
            parts.append((client, characters.windows(source, x.asstr("utf-8", "replace")[...].ravel())))
            continue
        if len(needed) > 2:
            x = gathered({name: as_array(arrays[name][...], source) for name in needed[:-1]}, source) if x.size else x
        parts.append((client, Split(source, x, as_labels(arrays[needed[-1]][...], source))))
    return parts
