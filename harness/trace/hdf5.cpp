#include "harness/trace/hdf5.hpp"

#include <array>
#include <cerrno>
#include <cstring>

#include "base/error.hpp"
#include "harness/trace/hdf5_heap.hpp"

namespace lockstep::hdf5 {
namespace {

std::string library_version() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  H5get_libversion(&major, &minor, &release);
  return fmt::format("{}.{}.{}", major, minor, release);
}

std::string latest_error() {
  const int system_error = errno;
  std::string innermost = "unknown error";
  const auto keep = [](unsigned, const H5E_error2_t* error, void* text) -> herr_t {
    if (error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_DOWNWARD, keep, &innermost);
  // For a failed system call the library's own text is several lines of internals.
  if (innermost.find("errno = ") != std::string::npos) return std::strerror(system_error);
  // Each of the library's structures has a version, and it knows only those up to its own.
  if (innermost.find("version") == std::string::npos) return innermost;
  return fmt::format(
      R"(it is in a newer format than HDF5 {} reads, or is damaged ({}); in h5py, write it with libver="v108")",
      library_version(), innermost);
}

[[noreturn]] void throw_latest_error() { throw Error("{}", latest_error()); }

herr_t checked(herr_t status) {
  if (status < 0) throw_latest_error();
  return status;
}

// If a dataset fails to close, as on a full disk, only H5Dclose forgets its id. HDF5 2 would follow
// that id to freed memory when a file closes.
herr_t release(hid_t id) { return H5Iget_type(id) == H5I_DATASET ? H5Dclose(id) : H5Idec_ref(id); }

Handle text_type() {
  Handle type(H5Tcopy(H5T_C_S1));
  checked(H5Tset_size(type, H5T_VARIABLE));
  checked(H5Tset_cset(type, H5T_CSET_UTF8));
  return type;
}

// With this, a text that is read as opaque bytes gives its reference to the heap.
herr_t leave_as_stored(hid_t /*from*/, hid_t /*to*/, H5T_cdata_t* /*state*/, size_t /*count*/,
                       size_t /*stride*/, size_t /*background_stride*/, void* /*values*/,
                       void* /*background*/, hid_t /*transfer*/) {
  return 0;
}

void start_library() {
  // Its exit handler crashes on a file that failed to close, as on a full disk.
  H5dont_atexit();
  keep_errors_quiet();
  [[maybe_unused]] static const herr_t once = checked(H5Tregister(
      H5T_PERS_SOFT, "as stored", text_type(), Handle(H5Tcreate(H5T_OPAQUE, 1)), leave_as_stored));
}

hsize_t user_block_bytes(hid_t object) {
  hsize_t size = 0;
  checked(H5Pget_userblock(Handle(H5Fget_create_plist(Handle(H5Iget_file_id(object)))), &size));
  return size;
}

void write_attribute(hid_t object, const char* name, hid_t type, const void* value) {
  const Handle scalar(H5Screate(H5S_SCALAR));
  const Handle attribute(H5Acreate2(object, name, type, scalar, H5P_DEFAULT, H5P_DEFAULT));
  checked(H5Awrite(attribute, type, value));
}

std::optional<Handle> open_attribute(hid_t object, const char* name, H5T_class_t kind) {
  if (checked(H5Aexists(object, name)) == 0) return std::nullopt;
  Handle attribute(H5Aopen(object, name, H5P_DEFAULT));
  if (H5Tget_class(Handle(H5Aget_type(attribute))) != kind ||
      H5Sget_simple_extent_npoints(Handle(H5Aget_space(attribute))) != 1) {
    throw Error("attribute '{}' must be one {}", name, kind == H5T_STRING ? "string" : "integer");
  }
  return attribute;
}

// The library's own intermediate groups would hold the time, and so differ from run to run.
void create_groups_above(hid_t file, const std::string& path) {
  const Handle creation(H5Pcreate(H5P_GROUP_CREATE));
  checked(H5Pset_obj_track_times(creation, false));
  for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
    const std::string group = path.substr(0, end);
    if (checked(H5Lexists(file, group.c_str(), H5P_DEFAULT)) == 0)
      Handle(H5Gcreate2(file, group.c_str(), H5P_DEFAULT, creation, H5P_DEFAULT)).close();
  }
}

void compress(hid_t creation, hid_t type, std::vector<hsize_t> chunk) {
  constexpr size_t chunk_bytes = size_t{1} << 19;
  constexpr size_t index_bytes = size_t{1}
                                 << 14;  // below this, an index of chunks outweighs the gain
  size_t row_bytes = H5Tget_size(type);
  for (size_t axis = 1; axis < chunk.size(); ++axis) row_bytes *= chunk[axis];
  if (row_bytes * chunk[0] < index_bytes) return;
  chunk[0] = std::clamp<hsize_t>(chunk_bytes / row_bytes, 1, chunk[0]);
  checked(H5Pset_chunk(creation, static_cast<int>(chunk.size()), chunk.data()));
  checked(H5Pset_shuffle(creation));
  checked(H5Pset_deflate(creation, 6));
}

// The name of a filter that the dataset uses and the library lacks.
std::optional<std::string> missing_filter(hid_t dataset) {
  const Handle creation(H5Dget_create_plist(dataset));
  for (int index = 0; index < H5Pget_nfilters(creation); ++index) {
    std::array<char, 64> name{};
    const H5Z_filter_t filter = H5Pget_filter2(creation, static_cast<unsigned>(index), nullptr,
                                               nullptr, nullptr, name.size(), name.data(), nullptr);
    if (H5Zfilter_avail(filter) <= 0) return fmt::format("'{}' (filter {})", name.data(), filter);
  }
  return std::nullopt;
}

Handle create_dataset(hid_t file, const std::string& path, hid_t type,
                      const std::vector<hsize_t>& shape, bool compressed) {
  create_groups_above(file, path);
  const Handle space(H5Screate_simple(static_cast<int>(shape.size()), shape.data(), nullptr));
  const Handle creation(H5Pcreate(H5P_DATASET_CREATE));
  checked(H5Pset_obj_track_times(creation, false));
  if (compressed) compress(creation, type, shape);
  // The end of a last chunk is stored too, so it must not be whatever was in memory.
  const bool is_chunked = H5Pget_layout(creation) == H5D_CHUNKED;
  checked(H5Pset_fill_time(creation, is_chunked ? H5D_FILL_TIME_ALLOC : H5D_FILL_TIME_NEVER));
  return Handle(H5Dcreate2(file, path.c_str(), type, space, H5P_DEFAULT, creation, H5P_DEFAULT));
}

}  // namespace

void keep_errors_quiet() { H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr); }

Handle::Handle(hid_t id) : id_(id) {
  if (id < 0) throw_latest_error();
}

Handle::~Handle() {
  if (id_ >= 0) release(id_);
}

void Handle::close() { checked(release(std::exchange(id_, H5I_INVALID_HID))); }

Handle create_file(const std::filesystem::path& path) {
  start_library();
  const Handle creation(H5Pcreate(H5P_FILE_CREATE));
  checked(H5Pset_obj_track_times(creation, false));
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  // From the 1.8 format on, the library checksums its own structures.
  checked(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V18));
  return Handle(H5Fcreate(path.c_str(), H5F_ACC_EXCL, creation, access));
}

Handle open_file(const std::filesystem::path& path) {
  start_library();
  if (checked(H5Fis_hdf5(path.c_str())) == 0)
    throw Error("not an HDF5 file; give a trace or a dump folder here, and a model after --model");
  // The cache of the file's structures takes many times its nominal size, and would grow with the
  // number of sites, though each is visited only a few times.
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
  H5AC_cache_config_t cache{};
  cache.version = H5AC__CURR_CACHE_CONFIG_VERSION;
  checked(H5Pget_mdc_config(access, &cache));
  cache.max_size = cache.initial_size = cache.min_size;
  checked(H5Pset_mdc_config(access, &cache));
  return Handle(H5Fopen(path.c_str(), H5F_ACC_RDONLY, access));
}

std::vector<std::string> list_datasets(hid_t file) {
  using Links = std::vector<std::pair<std::string, H5L_type_t>>;
  Links links;
  const auto collect = [](hid_t, const char* name, const H5L_info_t* link, void* all) -> herr_t {
    static_cast<Links*>(all)->emplace_back(name, link->type);
    return 0;
  };
  checked(H5Lvisit(file, H5_INDEX_NAME, H5_ITER_INC, collect, &links));
  std::vector<std::string> paths;
  for (const auto& [path, type] : links) {
    if (type != H5L_TYPE_HARD) throw Error("'{}' is a link, which a trace may not hold", path);
    const Handle object = concerning(fmt::format("'{}'", path), [&, name = path.c_str()] {
      return Handle(H5Oopen(file, name, H5P_DEFAULT));
    });
    if (H5Iget_type(object) != H5I_DATASET) continue;
    const Handle creation(H5Dget_create_plist(object));
    if (H5Pget_layout(creation) == H5D_VIRTUAL || H5Pget_external_count(creation) != 0) {
      throw Error("'{}' is stored in another file, which a trace may not do", path);
    }
    paths.push_back(path);
  }
  return paths;
}

void write_text(hid_t object, const char* name, const std::string& text) {
  const char* characters = text.c_str();
  write_attribute(object, name, text_type(), static_cast<const void*>(&characters));
}

void write_integer(hid_t object, const char* name, int value) {
  write_attribute(object, name, H5T_NATIVE_INT, &value);
}

std::optional<std::string> read_text(hid_t object, const char* name, const MappedFile& file) {
  const auto attribute = open_attribute(object, name, H5T_STRING);
  if (!attribute) return std::nullopt;
  const Handle type(H5Aget_type(*attribute));
  if (H5Tis_variable_str(type) == 0) {
    std::string text(H5Tget_size(type), '\0');
    checked(H5Aread(*attribute, type, text.data()));
    return text.substr(0, text.find('\0'));
  }
  std::vector<std::byte> reference(H5Aget_storage_size(*attribute));
  checked(H5Aread(*attribute, Handle(H5Tcreate(H5T_OPAQUE, reference.size())), reference.data()));
  const size_t superblock = std::min<size_t>(user_block_bytes(object), file.bytes().size());
  return std::string(text_in_heap(file.bytes().subspan(superblock), reference));
}

std::optional<int> read_integer(hid_t object, const char* name) {
  const auto attribute = open_attribute(object, name, H5T_INTEGER);
  if (!attribute) return std::nullopt;
  int value = 0;
  checked(H5Aread(*attribute, H5T_NATIVE_INT, &value));
  return value;
}

Dataset::Dataset(hid_t file, const std::string& path)
    : handle_(H5Dopen2(file, path.c_str(), H5P_DEFAULT)) {
  const Handle space(H5Dget_space(handle_));
  shape_.resize(static_cast<size_t>(checked(H5Sget_simple_extent_ndims(space))));
  checked(H5Sget_simple_extent_dims(space, shape_.data(), nullptr));
  if (shape_.empty()) throw Error("'{}' has no rows", path);
}

Dataset::Dataset(hid_t file, const std::string& path, hid_t type, const std::vector<hsize_t>& shape,
                 bool compressed)
    : handle_(create_dataset(file, path, type, shape, compressed)), shape_(shape) {}

size_t Dataset::cols() const {
  size_t cols = 1;
  for (size_t axis = 1; axis < shape_.size(); ++axis) cols *= shape_[axis];
  return cols;
}

bool Dataset::fits_in(size_t file_bytes) const {
  const haddr_t offset = H5Dget_offset(handle_);
  const size_t bytes = rows() * cols() * H5Tget_size(type());
  return offset == HADDR_UNDEF || (H5Dget_storage_size(handle_) == bytes && offset <= file_bytes &&
                                   bytes <= file_bytes - offset);
}

std::optional<size_t> Dataset::offset_of_floats() const {
  const haddr_t offset = H5Dget_offset(handle_);
  if (offset == HADDR_UNDEF || checked(H5Tequal(type(), H5T_NATIVE_FLOAT)) == 0)
    return std::nullopt;
  return offset;
}

std::pair<Handle, Handle> Dataset::select(RowRange rows) const {
  std::vector<hsize_t> start(shape_.size());
  std::vector<hsize_t> count = shape_;
  start[0] = rows.begin;
  count[0] = rows.size();
  Handle stored(H5Dget_space(handle_));
  checked(
      H5Sselect_hyperslab(stored, H5S_SELECT_SET, start.data(), nullptr, count.data(), nullptr));
  return {Handle(H5Screate_simple(static_cast<int>(count.size()), count.data(), nullptr)),
          std::move(stored)};
}

void Dataset::read(RowRange rows, hid_t memory_type, void* out) const {
  const auto [memory, stored] = select(rows);
  if (H5Dread(handle_, memory_type, memory, stored, H5P_DEFAULT, out) >= 0) return;
  // Asked only now, since a writer skips a filter on values that it does not shrink.
  const std::string error = latest_error();
  if (const auto filter = missing_filter(handle_))
    throw Error(
        "it is compressed with {}, which this HDF5 library lacks; write it with gzip or "
        "uncompressed",
        *filter);
  throw Error("{}", error);
}

void Dataset::write(RowRange rows, hid_t memory_type, const void* values) const {
  const auto [memory, stored] = select(rows);
  checked(H5Dwrite(handle_, memory_type, memory, stored, H5P_DEFAULT, values));
}

}  // namespace lockstep::hdf5
