#include "redis/settings.h"

#include <gtest/gtest.h>

#include "redis/topology.h"

namespace graphedit {
namespace {

TEST(Settings, ReadsEveryFormOfUrl) {
  const std::pair<const char*, const char*> cases[] = {
      {"host:1", "host:1"},
      {"[::1]:2", "[::1]:2"},
      {"rediss://me:p%40@w@host/3", "host:6379/3"},
      {"unix:///run/a@b.sock?db=4", "/run/a@b.sock/4"},
      {"redis+sentinel://a,b:5/main/6", "a:26379,b:5/main/6"}};
  for (const auto& [url, location] : cases) {
    Settings settings;
    ASSERT_TRUE(ParseUrl(url, &settings).ok()) << url;
    EXPECT_EQ(settings.Location(), location);
    EXPECT_EQ(settings.password, settings.tls.enabled ? "p@@w" : "");
  }
}

TEST(Settings, RefusesABadUrlWithoutRepeatingIt) {
  for (const char* url : {"", "http://:secret@h", "redis://:secret@", "redis://:secret@h:0",
                          "redis://:secret", "h/secret", "a,b", "redis+sentinel://h", "unix://"}) {
    Settings settings;
    const Status status = ParseUrl(url, &settings);
    EXPECT_EQ(status.code(), Code::kConfig) << url;
    EXPECT_EQ(status.message().find("secret"), std::string::npos);
  }
}

TEST(Topology, FindsSlotsAsTheClusterSpecificationDoes) {
  EXPECT_EQ(SlotOf("123456789"), 0x31C3);
  EXPECT_EQ(SlotOf("x{123456789}{y}"), 0x31C3);
  EXPECT_NE(SlotOf("{}123456789"), SlotOf("{}"));
}

}  // namespace
}  // namespace graphedit
