/* Loads and unloads the provider named by the argument, as a scan for plug-ins would. */
#include <dlfcn.h>

#include "link.h"

static void load_and_unload(const char *path)
{
	void *library = dlopen(path, RTLD_NOW);

	CHECK(library);
	OK(dlclose(library));
}

int main(int count, char **arguments)
{
	EQUAL(count, 2);
	for (int round = 0; round < 2; round++) {
		struct end a = { 0 }, b = { 0 };

		load_and_unload(arguments[1]);
		load_and_unload(arguments[1]);
		open_end(&a, 0);
		open_end(&b, 1);
		connect_end(&a, b.gid, b.qp->qp_num);
		connect_end(&b, a.gid, a.qp->qp_num);
		load_and_unload(arguments[1]);
		transfer(&a, &b, 8);
		close_end(&a);
		close_end(&b);
	}
	return 0;
}
