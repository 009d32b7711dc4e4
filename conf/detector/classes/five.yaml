# Person, vehicle, animal, food and furniture. The default.
# The paper has five object classes and names two. Each class lists its COCO and VOC names.
person: [person]
vehicle: [bicycle, car, motorcycle, motorbike, airplane, aeroplane, bus, train, truck, boat]
animal: [bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe]
food: [banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake,
       bottle, wine glass, cup, bowl]
furniture: [chair, couch, sofa, bed, dining table, diningtable, bench, toilet, tv, tvmonitor,
            potted plant, pottedplant]
