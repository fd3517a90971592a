// A loopback relay that holds each request back by 1 ms:  delay LISTENING_FD TARGET_PORT
// It is in C because a relay in Python would itself be the ceiling that is being measured.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

struct Route {
  int from, to, microseconds;
};

static void* Pump(void* argument) {
  const struct Route* route = argument;
  const int on = 1;
  setsockopt(route->to, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  char bytes[1 << 16];
  for (ssize_t size; (size = read(route->from, bytes, sizeof bytes)) > 0;) {
    if (route->microseconds) usleep(route->microseconds);
    if (send(route->to, bytes, size, MSG_NOSIGNAL) != size) break;
  }
  shutdown(route->to, SHUT_RDWR);
  return NULL;
}

static void Start(int from, int to, int microseconds) {
  struct Route* route = malloc(sizeof *route);
  *route = (struct Route){from, to, microseconds};
  pthread_t thread;
  pthread_create(&thread, NULL, Pump, route);
}

int main(int count, char** words) {
  if (count != 3) return 2;
  prctl(PR_SET_TIMERSLACK, 1);
  const struct sockaddr_in target = {.sin_family = AF_INET,
                                     .sin_port = htons(atoi(words[2])),
                                     .sin_addr = {htonl(INADDR_LOOPBACK)}};
  for (int near; (near = accept(atoi(words[1]), NULL, NULL)) >= 0;) {
    const int far = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(far, (const struct sockaddr*)&target, sizeof target) < 0) return 1;
    Start(near, far, 1000);
    Start(far, near, 0);
  }
  return 1;
}
