"""The formats that back ends read, by the names that their checkpoints carry."""

from orchestrator.checkpoints.formats import hdf5, keras_archive, keras_shards, orbax, saved_model, saver

KERAS_ARCHIVE = keras_archive.KerasArchive.name
KERAS_HDF5 = hdf5.KerasHdf5.name
KERAS_SHARDS = keras_shards.KerasShards.name
KERAS_ORBAX = orbax.KerasOrbax.name
ORBAX = orbax.Orbax.name
OBJECT_CHECKPOINT = saver.ObjectCheckpoint.name
SAVER_V1 = saver.SaverV1.name
SAVER_V2 = saver.SaverV2.name
SAVED_MODEL = saved_model.SavedModel.name

KERAS_FILES = (KERAS_ARCHIVE, KERAS_HDF5, KERAS_SHARDS, KERAS_ORBAX)
GRAPHS = (SAVER_V1, SAVER_V2, SAVED_MODEL)
OF_TENSORFLOW = (*KERAS_FILES, *GRAPHS, OBJECT_CHECKPOINT)
