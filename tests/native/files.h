/* The stand-in libraries keep a machine in files, so that a test can change it from outside. */
#include <dirent.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *place(const char *format, ...) {
    static __thread char path[1024];
    int used = snprintf(path, sizeof path, "%s/", getenv(MACHINE) ?: "/nonexistent");
    va_list rest;
    va_start(rest, format);
    vsnprintf(path + used, sizeof path - used, format, rest);
    va_end(rest);
    return path;
}

/* Whether the file exists. */
static int text(const char *path, char *into, size_t room) {
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    into[fread(into, 1, room - 1, file)] = 0;
    fclose(file);
    return 1;
}

static long long number(const char *path, long long absent) {
    char digits[32];
    return text(path, digits, sizeof digits) ? strtoll(digits, NULL, 0) : absent;
}

static int numbers(const char *path, unsigned *into, int room) {
    char line[2048] = "", *at = line, *end;
    int count = 0;
    text(path, line, sizeof line);
    for (unsigned one; count < room && (one = strtoul(at, &end, 0), end != at); at = end)
        into[count++] = one;
    return count;
}
