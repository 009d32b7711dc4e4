# PerceptSent's 146 box names, spelled as in its files, in twelve classes.
person: [person, policeman, soldier, firefighter]
animal: [animal, insect]
vehicle: [car, boat, motorcycle, bicicle, truck, train, bus, police car, van, crane, excavator,
          tank, firetruck, plane, ambulance, helicopter, tractor, trailer home, carriage, atv]
building: [building, window, door, collumn, bridge, wall, gate, tunnel, tent, chimney, food stand,
           wind turbine, windmill, ferris wheel, pyramid, water tank]
vegetation: [tree, vegetation, grass, flowers, tree trunk, cactus]
sky: [sky, sun, moon, rainbow, fireworks]
landscape: [river, sea, mountain, rocks, beach, dirt, waterfall, pool, lava, ice, cave]
road: [street, sidewalk, road, crosswalk, train track, pathway, manhole cover, court]
street furniture: [sign, light pole, traffic cone, bench, trash can, power pole, flag, dumpster,
                   phone booth, fountain, chemical toilet, statue, mail box, gas pump, power wires]
graffiti: [graffiti]
waste or hazard: [trash, debris, weapon, weapom, bomb, smoke, fire, barbed wire, bones, syringe]
other object: [chair, fireplace, camera, umbrella, bookshelve, grave, table, pushcart, lock, shoe,
               motor, couch, barrel, barrell, toilet, pen, glove, shopping cart, clock,
               stuffed animal, mattress, megaphone, fan, ball, baloon, radio, lawnmower,
               skateboard, container, guitar, oven, anvil, bed, wheelchair, spoon, wheel,
               marshmallow, fork, birdhouse, coffe machine, anchor, bookstand, key, pizza, phone,
               vr, hammock, wristwatch]
