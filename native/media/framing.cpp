// Finding and checking the frames of compressed sound, without decoding them.
#include <array>

#include "media.h"

namespace bl::media {

namespace {

constexpr size_t kSlices = 16;

// Table n is what a byte adds to the checksum when n more bytes follow it.
constexpr auto kCrcTables = [] {
  std::array<std::array<uint16_t, 256>, kSlices> tables{};
  for (unsigned byte = 0; byte < 256; ++byte) {
    uint16_t crc = uint16_t(byte << 8);
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = uint16_t(crc << 1 ^ (crc & 0x8000 ? 0x8005 : 0));
      table[byte] = crc;
    }
  }
  return tables;
}();

}  // namespace

uint16_t crc16(const uint8_t* data, size_t size) {
  uint16_t crc = 0;
  for (; size >= kSlices; data += kSlices, size -= kSlices) {
    uint16_t rest = 0;
    for (size_t i = 2; i < kSlices; ++i) rest ^= kCrcTables[kSlices - 1 - i][data[i]];
    crc = rest ^ kCrcTables[kSlices - 1][data[0] ^ crc >> 8] ^ kCrcTables[kSlices - 2][data[1] ^ (crc & 255)];
  }
  for (; size; ++data, --size) crc = uint16_t(crc << 8) ^ kCrcTables[0][*data ^ crc >> 8];
  return crc;
}

std::vector<int64_t> mp3_frame_ends(const uint8_t* data, size_t size, uint8_t second_byte, const uint16_t* sizes) {
  std::vector<int64_t> ends;
  // The second byte's last bit only says whether the frame has a checksum.
  for (size_t at = 0; at + 4 <= size && data[at] == 0xff && (data[at + 1] | 1) == (second_byte | 1);) {
    const size_t length = sizes[data[at + 2]];
    if (!length || length > size - at) break;
    ends.push_back(int64_t(at += length));
  }
  return ends;
}

}  // namespace bl::media
